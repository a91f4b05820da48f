"""An engine that gives a set answer, for the cases that no real model can be made to produce."""

import threading

from canter.api.llm import LLM
from canter.api.preprocessor import Preprocessor
from canter.api.protocol import ModelInfo
from canter.checkpoint import GenerationConfig
from canter.decoding.job import Token, Usage
from canter.decoding.limits import Limits
from canter.text.template import ChatTemplate
from tests.api.toys import toy_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]


class ScriptedEngine:
    """Each of `steps` is a list of tokens, or an error. When `paced`, a step waits for a call of `allow`."""

    def __init__(self, steps, vocabulary, paced):
        self.steps, self.limits = steps, Limits(4096, vocabulary, vocabulary)
        self.sequences, self.jobs, self.cancelled, self.threads = [], [], [], []
        self._permits = threading.Semaphore(0 if paced else 10**9)
        self._closed = False

    def allow(self, steps=1):
        self._permits.release(steps)

    def submit(self, sequences):
        for sequence in sequences:
            self.sequences.append(sequence)
            self.jobs.append(sequence.job)
            self.threads.append(threading.Thread(target=self._run, args=(sequence,), daemon=True))
            self.threads[-1].start()

    def cancel(self, sequence):
        self.cancelled.append(sequence)
        self.allow()

    def close(self, wait=True):
        self._closed = True
        self.allow(len(self.jobs) + 1)

    def _run(self, sequence):
        job, listener, cursor, count = sequence.job, sequence.listener, sequence.cursor, 0
        if cursor:
            cursor.settle()

        def play():
            nonlocal count
            for step in self.steps:
                self._permits.acquire()
                if self._closed or sequence in self.cancelled:
                    return "cancelled"
                if isinstance(step, Exception):
                    raise step
                for token in step:
                    count += 1
                    if cursor:
                        cursor.take(token, None, None)
                        cursor.settle()
                        if isinstance(cursor.ending, Exception):
                            raise cursor.ending
                    if not listener.accept(Token(token)):
                        return "stop"
                    if count == job.max_tokens:
                        return "length"
                listener.flush()
            return "stop"

        try:
            ending = play()
        except Exception as error:
            listener.fail(error)
        else:
            listener.finish(ending, Usage(len(job.prompt), 0, count, count, 0, 0.0, 0.0, 0.0))


def scripted(*steps, template=CHATML, paced=False, defaults=None, tokenizer=None):
    """An `LLM` whose steps are each some text, a list of tokens, or an error."""
    tokenizer = tokenizer or toy_tokenizer()
    steps = [tokenizer.encode(step) if isinstance(step, str) else step for step in steps]
    engine = ScriptedEngine(steps, len(tokenizer), paced)
    template = template and ChatTemplate(template, tokenizer)
    info = ModelInfo("scripted", "llama", 1, "F32", 1, engine.limits.context, len(tokenizer), None, False, False)
    return LLM(engine, Preprocessor(engine.limits, tokenizer, template, defaults or GenerationConfig()), info)


def one_by_one(text):
    return [[token] for token in toy_tokenizer().encode(text)]


def lockstep(llm, prompt, **options):
    """The chunks of a paced model for a reader who keeps up: one for each step, and the last."""
    chunks, stream = [], llm.stream(prompt, **options)
    llm.engine.steps.append([])  # so that the ending waits its turn too
    while not chunks or not chunks[-1].finish_reason:
        llm.engine.allow()
        chunks.append(next(stream))
    return chunks
