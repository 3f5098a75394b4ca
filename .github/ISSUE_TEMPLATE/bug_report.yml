name: Bug report
description: An error, a wrong answer, or a run that is slower than it should be
body:
  - type: textarea
    id: problem
    attributes:
      label: What happened, and what did you expect?
      description: Give the steps. Attach the workflow, and the image or video if you can share it.
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `fovea doctor --model M`
      description: >-
        M is your model's folder, file or hub id. It shows your versions and GPU, and how that model runs on them.
        If you have no `fovea` command, run `python -m pip install ./ComfyUI/custom_nodes/Fovea` with ComfyUI's own
        Python (in the portable build that is `python_embeded\python.exe`, and the command is then
        `python_embeded\Scripts\fovea.exe`). If the command fails, paste its error.
      render: text
    validations:
      required: true
  - type: textarea
    id: log
    attributes:
      label: The node's report, or the error from ComfyUI's log
      description: Paths and answers may be private, so read it before you paste it.
      render: text
