"""What must be there in the end and what must be gone, from what people did and what their boards showed them.

It knows nothing of versions, logs or objects. A session shows a `topic`, which a fork changes and nothing else does.
"""

import collections
import itertools
from dataclasses import dataclass
from typing import NamedTuple


class Shown(NamedTuple):
    user: str
    name: str
    topic: int
    messages: tuple[int, ...]


@dataclass(eq=False)
class Act:
    """Something that a person did on a board."""

    board: str
    at: int
    sent_at: int | None = None
    """When that board next synced, or was destroyed."""
    was_destroyed: bool = False
    """Whether the only record of it may have been destroyed before that."""

    @property
    def is_certain(self):
        return self.sent_at is not None and not self.was_destroyed


class Oracle:
    def __init__(self):
        self._clock, self._acts = itertools.count(1), []
        self._heard_at, self._blank_at, self._unaware = collections.Counter(), collections.Counter(), set()
        self._owed = {}
        """The act that each (topic, user, message) was acknowledged in."""
        self._dropped, self._replaced = set(), set()
        self._changes, self._erasures = collections.defaultdict(list), collections.defaultdict(list)
        self._deletes, self._owned_since = [], {}
        self._ever_shown, self._damaged = collections.defaultdict(set), set()
        self._said = collections.defaultdict(set)

    def _act(self, board, topic=None):
        self._acts.append(act := Act(board, next(self._clock)))
        self._changes[topic].append(act)
        return act

    def _knows(self, board, act):
        is_own = act.board == board and act.at > self._blank_at[board]
        return is_own or (act.sent_at is not None and act.sent_at <= self._heard_at[board])

    # What people do

    def saw(self, board, sessions):
        self._ever_shown[board] |= {(each.topic, message) for each in sessions for message in each.messages}

    def acknowledged(self, board, topic, user, messages):
        act = self._act(board, topic)
        self._owned_since[topic, user] = act.at
        self._said[topic].update(messages)
        if all(self._knows(board, erasure) for erasure in self._erasures[user]):
            self._owed |= {(topic, user, message): act for message in messages}

    def replaced(self, topic, messages):
        self._replaced |= {(topic, message) for message in messages}

    def renamed(self, board, session):
        self._act(board, session.topic)

    def handed_over(self, board, session, user):
        for message in session.messages:
            self._owed.pop((session.topic, session.user, message), None)
        self.acknowledged(board, session.topic, user, session.messages)

    def deleted(self, board, session, remaining):
        topic = session.topic
        self._dropped |= {(topic, message) for message in session.messages}
        if (board, topic) in self._damaged:  # It may show less of the session than it once did.
            self._dropped |= {pair for pair in self._ever_shown[board] if pair[0] == topic}
        knows_all = all(self._knows(board, act) and not act.was_destroyed for act in self._changes[topic])
        if knows_all and topic not in {each.topic for each in remaining}:
            self._deletes.append((topic, len(self._changes[topic]), self._act(board)))

    def erased(self, board, user):
        self._erasures[user].append(self._act(board))
        self._owed = {key: act for key, act in self._owed.items() if key[1] != user}

    # What happens to them

    def sent(self, board):
        now = next(self._clock)
        for act in self._acts:
            if act.board == board and act.sent_at is None:
                act.sent_at = now

    def synced(self, board):
        self.sent(board)
        if not self._unaware:
            self._heard_at[board] = next(self._clock)
        self._unaware.discard(board)

    def log_damaged(self, boards):
        """News may not get through until every board has synced."""
        self._unaware = set(boards)

    def destroyed(self, board):
        self._heard_at[board], self._blank_at[board] = 0, next(self._clock)
        for act in self._acts:
            act.was_destroyed |= act.board == board and act.sent_at is None

    def recovered(self, board, sessions, *, is_damaged):
        """What it shows now may be a copy of its own, unless the delete of that had been sent."""
        for topic in {each.topic for each in sessions}:
            if is_damaged:
                self._damaged.add((board, topic))
            if not any(deleted == topic and act.is_certain for deleted, _, act in self._deletes):
                self._act(board, topic)

    # The verdict

    def lost(self, sessions):
        held = {(each.topic, each.user, message) for each in sessions for message in each.messages}
        excused = self._dropped | self._replaced
        return sorted(
            (topic, user, message)
            for (topic, user, message), act in self._owed.items()
            if not act.was_destroyed
            and (topic, message) not in excused
            and (topic, user, message) not in held
        )

    def undeleted(self, sessions):
        """Those that were deleted or erased with all that anyone has done to them."""
        gone = {
            topic
            for topic, count, act in self._deletes
            if act.is_certain and count == len(self._changes[topic])
        }
        return [
            each
            for each in sessions
            if each.topic in gone
            or any(
                act.is_certain and act.at > self._owned_since.get((each.topic, each.user), act.at)
                for act in self._erasures[each.user]
            )
        ]

    def secrets(self, sessions):
        """The messages that no file may hold. A session that survives keeps the state of what was edited out of it."""
        topics = {each.topic for each in sessions}
        kept = {message for each in sessions for message in each.messages}
        kept |= {message for topic, message in self._replaced if topic in topics}
        kept |= {message for _, topic in self._damaged if topic in topics for message in self._said[topic]}
        deleted = {message for _, message in self._dropped}
        deleted |= {
            message for topic, message in self._replaced if any(pair[0] == topic for pair in self._dropped)
        }
        for (topic, user), since in self._owned_since.items():
            if any(act.is_certain and act.at > since for act in self._erasures[user]):
                deleted |= self._said[topic]
        # Nobody can delete a session whose only copy was destroyed, and its state may lie on some board.
        orphaned = {topic for topic, acts in self._changes.items() if any(act.was_destroyed for act in acts)}
        return sorted(
            deleted
            - kept
            - {m for topic in orphaned - {None} for m in self._said[topic] if (topic, m) not in self._dropped}
        )

    @property
    def obligations(self):
        return len(self._owed)
