"""A long seeded completion without an image, on a model whose layers expect one."""

from support.replies import outcome_of_events


def test_ten_thousand_tokens_give_the_same_text_twice(mllama):
    prompt = [(7 * position) % 600 for position in range(9700)]
    body = {"prompt": prompt, "seed": 1234, "max_tokens": 300, "ignore_eos": True, "return_token_ids": True}
    first, second = (outcome_of_events(mllama.stream(body)) for _ in range(2))
    assert first == second
    assert (first.prompt_tokens, first.completion_tokens) == (9700, 300)
