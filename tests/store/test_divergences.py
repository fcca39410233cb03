import random

from tests.support.state import GEOMETRY, ids, save


def test_a_fork_is_compared_with_the_latest_prompt_that_it_leaves_and_costs_what_both_have(store):
    choose, opening, body = random.Random(0), ids(300), list(range(5000, 5700))
    earlier = None
    for number in range(12):
        kept = choose.randrange(32, len(body))
        prompt = [
            *opening,
            9000 + number,
            *body[:kept],
            *range(20_000 * (number + 1), 20_000 * (number + 1) + 50),
        ]
        asked = store.divergence(GEOMETRY, prompt, 300)
        save(store, prompt)
        if earlier is None:
            assert asked is None and not store.divergences()
        else:
            for found in (asked, store.divergence(GEOMETRY, prompt, 300), store.divergences()[0]):
                assert (found.position, found.cost) == (300, min(kept, len(earlier) - 351))
                assert (found.stored.tolist(), found.new.tolist()) == (earlier[300:], prompt[300:])
        earlier = prompt
    assert (len(store.divergences()), len(store.divergences(limit=3))) == (11, 3)


def test_a_continued_prompt_is_no_fork_and_other_users_prompts_are_never_found(store):
    save(store, ids(100), user="ada")
    save(store, ids(100) + [7] * 400, user="ada")
    other = [*ids(100)[:50], 7]
    assert not store.divergences() and store.divergence(GEOMETRY, other, 50, user="bob") is None
    save(store, other, user="bob")
    save(store, other, user="ada")
    assert [found.user for found in store.divergences()] == ["ada"] and not store.divergences(user="bob")
