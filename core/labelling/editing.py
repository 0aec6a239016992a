"""The steps that a user takes: labelling, minding the classes, and taking a step back."""

from __future__ import annotations

from typing import Any, Iterable, NamedTuple, Optional, Sequence, Tuple

from ...util.data.tables.cells import appearance, composed
from ...util.data.tables.label_history import Changes
from ...util.errors import UserError
from .table import LabelTable

#: An image's classes, or None if it has not been labelled.
Label = Optional[Tuple[str, ...]]
_LONGEST_NAME = 100


class Answer(NamedTuple):
    """What the user says of an image. It counts only if the image still has the label `before`."""

    file: str
    before: Label
    #: None skips the image, and takes away any label that it has.
    label: Label
    is_random: bool = False


class Done(NamedTuple):
    #: None if nothing changed.
    step: int | None
    #: The images that had been changed elsewhere in the meantime, and stay as they are.
    refused: int = 0


class Editor:
    def __init__(self, table: LabelTable) -> None:
        self.table = table

    @property
    def classes(self) -> list[str]:
        """In the order in which they were added."""
        records = self.table.state["classes"]
        return sorted(records, key=lambda name: records[name]["colour"])

    def renames(self) -> dict[str, str]:
        """What each name that is no class any more has become."""
        history, classes = self.table.history, self.table.state["classes"]
        last = {x.notes["renamed"][0]: x.number for x in history.steps if "renamed" in x.notes}
        now = {old: history.renamed(old, number - 1) for old, number in last.items()}
        return {old: new for old, new in now.items() if old not in classes and new in classes}

    def answer(self, answers: Iterable[Answer], request: str = "", **notes: Any) -> Done:
        """A label that is given again is confirmed. A repeated `request` changes nothing."""
        with self.table.editing():
            state, renames = self.table.state, self.renames()
            steps = (x for x in self.table.history.steps if x.notes.get("request") == request)
            if request and (earlier := next(steps, None)):
                return Done(earlier.number)
            changes: Any = {section: {} for section in ("labels", "skipped", "confirmed")}
            refused = 0
            for file, *labels, is_random in answers:
                before, after = (_followed(x, renames) for x in labels)
                self._check(after)
                entry = state["labels"].get(file)
                now, picked = entry or (None, "model")
                if now not in (before, after):
                    refused += 1
                    continue
                was_blind = picked == "random"
                # A check that is changed with the model's opinion in view is asked for again.
                picked = (
                    "random" if is_random else "model" if was_blind and after != now else picked
                )
                new = None if after is None else [after, picked]
                confirmed = after if entry and not is_random else None
                skipped = None if new else is_random or was_blind
                changes["labels"][file] = entry, new
                changes["skipped"][file] = state["skipped"].get(file), skipped
                changes["confirmed"][file] = state["confirmed"].get(file), confirmed
            return Done(self.table.step("labelling", changes, request=request, **notes), refused)

    def add(self, names: Sequence[str], only_new: bool = False) -> tuple[Done, list[str]]:
        """Also returns their spellings. `only_new` leaves out a name that was ever a class."""
        with self.table.editing():
            steps, records = self.table.history.steps, dict(self.table.state["classes"])
            past = {name for step in steps for name in step.changes.get("classes", ())}
            spellings, changes = [], {}
            for name in names:
                spellings.append(name := _spelling(name, records))
                if name not in records and not (only_new and name in past):
                    records[name] = self.table.class_record(records)
                    changes[name] = None, records[name]
            return Done(self.table.step("adding classes", {"classes": changes})), spellings

    def rename(self, old: str, new: str) -> Done:
        """A name that is taken merges the two classes."""
        with self.table.editing():
            return self._renamed(old, new)

    def delete(self, name: str) -> Done:
        with self.table.editing():
            self._check([name])
            if any(name in names for names, _ in self.table.state["labels"].values()):
                raise UserError(
                    f"{name!r} has labels. Merge it into another class, by renaming it."
                )
            changes = {name: (self.table.state["classes"][name], None)}
            return Done(self.table.step("deleting a class", {"classes": changes}))

    def undo(self, number: int) -> Done:
        """A new step that takes that one back, as far as nothing else has changed it since."""
        with self.table.editing():
            state = self.table.state
            step = next((x for x in self.table.history.steps if x.number == number), None)
            if step is None:
                raise UserError("that step is not in the table's history.")
            old, new = step.notes.get("renamed", (None, None))
            if new in step.changes.get("classes", ()) and old not in state["classes"]:
                return self._renamed(self.renames().get(new, new), old)  # It was no merge.
            renames, refused = self.renames(), 0
            changes: Changes = {}
            for section in step.changes.keys() - {"settings"}:
                changes[section] = {}
                for key, values in step.changes[section].items():
                    before, after = values
                    if section == "labels":
                        own = {x: y for x, y in renames.items() if x != old}
                        before, after = (x and [_followed(x[0], own), x[1]] for x in values)
                    if state[section].get(key) == after:
                        changes[section][key] = after, before
                    else:
                        refused += section == "labels"
            self._free_keys(changes.get("classes", {}))
            # Taking back the undoing of a merge merges again.
            notes = {"renamed": step.notes["unmerged"]} if "unmerged" in step.notes else {}
            notes = {"unmerged": [old, new]} if old else notes
            return Done(self.table.step(f"undoing {step.what}", changes, **notes), refused)

    def take_out(self) -> Done:
        """The user meant the table as it was saved, without what was put back."""
        with self.table.editing():
            put_back, self.table.put_back = self.table.put_back, None
            labels, pairs = self.table.state["labels"], put_back.changes if put_back else {}
            changes = {x: (now, saved) for x, (saved, now) in pairs.items() if labels.get(x) == now}
            step = self.table.step("keeping the table as it was saved", {"labels": changes})
            return Done(step, len(pairs) - len(changes))

    def _renamed(self, old: str, new: str) -> Done:
        state = self.table.state
        self._check([old])
        new = _spelling(new, state["classes"].keys() - {old})
        if new == old:
            return Done(None)
        classes = {old: (state["classes"][old], None)}
        if new not in state["classes"]:
            classes[new] = None, state["classes"][old]
        labels = {x: (y, [_followed(y[0], {old: new}), y[1]]) for x, y in state["labels"].items()}
        confirmed = {x: (y, _followed(y, {old: new})) for x, y in state["confirmed"].items()}
        changes: Any = {"classes": classes, "labels": labels, "confirmed": confirmed}
        return Done(self.table.step("renaming a class", changes, renamed=[old, new]))

    def _free_keys(self, changes: dict[str, Any]) -> None:
        """A class that comes back does not take its key from one that has it now."""
        keys = {x["key"] for name, x in self.table.state["classes"].items() if name not in changes}
        for name, (now, record) in changes.items():
            if record and record["key"] in keys:
                changes[name] = now, {**record, "key": None}

    def _check(self, names: Sequence[str] | None) -> None:
        if unknown := set(names or ()) - self.table.state["classes"].keys():
            raise UserError(f"there is no class {min(unknown)!r}. It may have been deleted.")
        if names is not None and len(names) != 1 and not self.table.multi_label:
            raise UserError("an image has one label here. For more, start with --multi_label.")


def _followed(names: Iterable[str] | None, renames: dict[str, str]) -> list[str] | None:
    return None if names is None else sorted({renames.get(name, name) for name in names})


def _spelling(name: str, classes: Iterable[str]) -> str:
    """That of a class that looks the same, if there is one."""
    name = composed(" ".join(name.split()))
    if not (appearance(name) and len(name) <= _LONGEST_NAME and appearance(name).isprintable()):
        raise UserError(f"a class's name needs 1 to {_LONGEST_NAME} printable characters.")
    return next((x for x in classes if appearance(x) == appearance(name)), name)
