"""An ambiguous grammar, whose masks grow slower with every token, against a real engine."""

from support.replies import chat

AMBIGUOUS = chat(
    "Hi", guided_grammar='start: s\ns: s s s | s s | "a"', n=63, max_tokens=2000, min_tokens=2000
)


def test_the_choices_of_a_slow_grammar_fail_together_and_the_engine_goes_on(llama):
    restarts = llama.restarts
    error = llama.refusal(AMBIGUOUS, 422)
    assert (error["code"], "over all choices" in error["message"]) == ("schema_violation", True)
    llama.wait_until_idle()
    choices = llama.answer(chat("Hi", guided_choice=["yes"], n=63))["choices"]
    assert {(each["message"]["content"], each["finish_reason"]) for each in choices} == {("yes", "stop")}
    assert llama.restarts == restarts
