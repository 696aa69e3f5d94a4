"""Time speculative decoding on a real model that is asked to copy a text with small edits.

usage: copy_task.py CHECKPOINT

CHECKPOINT is an instruction-tuned model. The texts are from the built-in sample.
"""

import json
import sys
from functools import partial

import nvfp4kit
from nvfp4kit.bench.timing import seconds
from nvfp4kit.data.text import read_text

SAMPLE = read_text(None).content
PROSE = "\n\n".join(SAMPLE.split("\n\n")[1:3])
CODE = SAMPLE[SAMPLE.index("class Interval:") : SAMPLE.index("def format_time")]
TASKS = {
    "prose": f'Copy this text word for word, but write "boat" for "ferry".\n\n{PROSE}',
    "code": f"Rename Interval to Span, and give all the code again.\n\n```python\n{CODE}```",
}

if __name__ == "__main__":
    model = nvfp4kit.load(sys.argv[1])
    for name, prompt in TASKS.items():
        call = partial(nvfp4kit.generate, model, prompt, chat=True, max_new_tokens=256)
        done = call()
        same = call(draft="ngram").tokens == done.tokens
        rates = {
            str(draft): round(
                len(done.tokens) / seconds(partial(call, draft=draft), model.device, 3)
            )
            for draft in (None, "ngram")
        }
        facts = {"task": name, "tokens": len(done.tokens), "same": same, "tokens/s": rates}
        print(json.dumps(facts | {"text": done.text}))
