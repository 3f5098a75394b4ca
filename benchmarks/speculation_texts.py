"""What the trained models are asked in the speculation benchmark."""

import random

_STORY = """
The harbour town woke slowly on the first morning of spring. Fishermen carried their nets down the stone steps, and
the baker opened her shutters to let the smell of warm bread into the street. A grey cat sat on the wall beside the
chapel and watched the gulls quarrel over a crust. By eight o'clock the children were on their way to school, dragging
sticks along the railings and daring each other to jump the puddles left by the night's rain. At the end of the pier
stood the old lighthouse, which had been dark for eleven years. The council had voted twice to pull it down, and twice
a retired teacher had gathered enough signatures to save it. She believed that the building could become a small
museum, with a room for the lifeboat records and another for the photographs that families kept in their attics. Few
people thought that she would ever find the money, but nobody liked to tell her so. That morning a letter arrived from
a lawyer in the capital. A sailor who had been rescued there as a boy had died at the age of ninety, and he had left
his house and his savings to the town. There was only one condition, which was that the lamp should be lit again on
one night of every year. The teacher read the letter three times at her kitchen table. Then she put on her best coat,
walked to the town hall, and waited on the steps until the clerk came with the key. By the autumn the windows had been
mended and the stairs were safe to climb. On the first of November the whole town gathered on the beach, and a little
after sunset the light swept across the water once more.
"""


def _with_typos(text: str) -> str:
    """Two letters are swapped in about one long word of twelve."""
    dice = random.Random(0)
    swapped = (w[0] + w[2] + w[1] + w[3:] if len(w) > 4 and dice.random() < 1 / 12 else w for w in text.split())
    return " ".join(swapped)


TYPOS = f"Fix the spelling mistakes in this text, and change nothing else:\n\n{_with_typos(_STORY)}"
FREE_TEXT = "Write a detailed description of a photograph of a busy market street at dusk, as a caption for a data set."
