"""The workload for an embedding model: texts, batches, token ids, and some requests that must be refused."""

from .history import Case
from .workload import POISON_SEEDS, ServedModel, Workload

EMBEDDINGS = "/v1/embeddings"

_MISTAKES: dict[str, dict[str, object]] = {
    "invalid_value": {"input": ["boat", ""]},
    "token_id_out_of_range": {"input": [[99999999]], "add_special_tokens": True},
}


class EmbeddingWorkload(Workload):
    has_decode_steps = False

    def __init__(self, seed: int, model: ServedModel) -> None:
        super().__init__(seed, model)
        self._makers = [self._plain, self._batch, self._long, self._bad]

    def poison(self) -> Case:
        case = self._random.choice([self._plain, self._batch])()
        return Case(
            "poison", EMBEDDINGS, case.body | {"seed": next(self._poison_seeds)}, "request_quarantined"
        )

    def evaluation(self, num_prompts: int) -> list[Case]:
        seed = self._random.randrange(POISON_SEEDS)
        return [self._case("evaluation", [f"{number}. A boat."], seed=seed) for number in range(num_prompts)]

    def _plain(self) -> Case:
        return self._case("text", [self._sentence()])

    def _batch(self) -> Case:
        """It takes several steps, so a fault finds some of its vectors finished."""
        return self._case("batch", [self._sentence() for _ in range(self._random.randint(8, 40))])

    def _long(self) -> Case:
        token_ids = self._random.choices(self._model.word_ids, k=self._random.randint(600, 1300))
        return self._case("long", [token_ids], add_special_tokens=True)

    def _bad(self) -> Case:
        code, body = self._random.choice(list(_MISTAKES.items()))
        return Case("bad", EMBEDDINGS, body, code)

    def _case(self, name: str, inputs: list[str] | list[list[int]], **fields: object) -> Case:
        # The history keeps every vector, and a few numbers are enough to tell them apart.
        body = {"input": inputs, "dimensions": 8, "truncate_prompt_tokens": -1}
        return Case(name, EMBEDDINGS, body | fields)
