from sessionstore.store import pictures
from sessionstore.store.pictures import Picture, with_pictures

PROMPT = [1, 2, *[9] * 12, 3, 4]


def test_another_picture_is_another_prefix_and_a_second_leaves_the_first_alone():
    one = with_pictures(PROMPT, [Picture(2, 8, b"one")])
    two = with_pictures(PROMPT, [Picture(2, 8, b"one"), Picture(8, 14, b"two")])
    other = with_pictures(PROMPT, [Picture(2, 8, b"other")])
    assert one[:8] == two[:8] and one[:2] + one[8:] == PROMPT[:2] + PROMPT[8:]
    assert all(
        ours != theirs and 2**30 <= ours < 2**31 for ours, theirs in zip(one[2:8], other[2:8], strict=True)
    )
    assert [pictures.outside_pictures(two, at) for at in (1, 2, 3, 7, 8, 13, 14, 16)] == [
        1,
        2,
        2,
        2,
        8,
        8,
        14,
        16,
    ]
    assert (pictures.end_of_pictures(two), pictures.end_of_pictures(PROMPT)) == (14, 0)


def test_a_picture_of_one_token_still_has_128_bits_and_keeps_the_text_after_it_apart():
    first, second = (with_pictures([1, 9, 5, word, 7, 8, 6], [Picture(1, 2, b"one")]) for word in (3, 4))
    assert sum(map(pictures.is_picture, first)) * 29 >= 128 and first != second
    assert pictures.outside_pictures(first, 5) == 1
