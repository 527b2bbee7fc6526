"""Streams from a local model, and goes on from the same token after a crash."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from supervisord_lite.runtime import Event, Fail


class Model:
    """Takes {"prompt": "...", "max_tokens": 200}."""

    def __init__(self, model):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def __call__(self, ctx, message):
        if not isinstance(message, dict) or not isinstance(message.get("prompt"), str):
            raise Fail('send {"prompt": "..."}')
        turn = [{"role": "user", "content": message["prompt"]}]
        prompt = self.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, tokenize=False
        )

        # Text does not always split into the tokens that made it, so the ids are logged too.
        answer = ctx.resume("token_id")
        said = "".join(ctx.resume())
        ids = self.greedy(self.tokenizer.encode(prompt, add_special_tokens=False) + answer)
        while True:
            # A character can span tokens: hold it back until it is whole.
            text = self.tokenizer.decode(answer).rstrip("\ufffd")
            if len(text) > len(said):
                yield text[len(said) :]
                said = text
            if len(answer) >= message.get("max_tokens", 200) or (token := next(ids, None)) is None:
                return said
            answer.append(token)
            yield Event(token, name="token_id")

    @torch.inference_mode()
    def greedy(self, ids):
        cache = None
        while True:
            output = self.model(torch.tensor([ids]), cache=cache, use_cache=True)
            token, cache = int(output.logits[0, -1].argmax()), output.cache
            if token == self.tokenizer.eos_token_id:
                return
            yield token
            ids = [token]
