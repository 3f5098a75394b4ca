"""Runs llama.cpp's converter many times in one process: `python convert_to_gguf.py LLAMA_CPP JOBS_AS_JSON`."""

import importlib
import json
import sys


def main(llama_cpp: str, jobs: str) -> None:
    sys.path[:1] = [llama_cpp]
    converter = importlib.import_module("convert_hf_to_gguf")
    text_model = importlib.import_module("conversion.base").TextModel
    recognise = text_model.get_vocab_base_pre
    for splitter, arguments in json.loads(jobs):
        # It knows a tokenizer by the ids that it gives, so it has to be told what a stand-in stands for.
        text_model.get_vocab_base_pre = (lambda *_, name=splitter: name) if splitter else recognise
        sys.argv[1:] = arguments
        converter.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
