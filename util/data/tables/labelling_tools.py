"""The exports of Label Studio, CVAT, FiftyOne, Edge Impulse and COCO, as the records of a table."""

from __future__ import annotations

import logging
from typing import Any, Dict, Iterator, List, Mapping, Sequence
from xml.etree import ElementTree

from ...errors import UserError
from ..strings import some

log = logging.getLogger("ipumae")

Record = Dict[str, Any]
#: The folders in which CVAT and FiftyOne put the images that have no label.
NO_LABEL_FOLDERS = ("no_label", "_unlabeled")
#: What one annotator has given one image, by the name of the control.
_Answers = Dict[str, List[Any]]


class NoImageLabels(UserError):
    """An export that labels only parts of its images, or nothing."""


def from_json(path: str, document: Any) -> list[Record] | None:
    """The records of a labelling tool's export; None for any other JSON."""
    document = _lowered(document)
    try:
        if isinstance(document, list) and document and all(map(_is_task, document)):
            return _label_studio(path, [_lowered(task) for task in document])
        if not isinstance(document, dict):
            return None
        if all(_are_records(document.get(x)) for x in ("images", "annotations", "categories")):
            return list(_coco(document))
        if _are_records(files := document.get("files", [])) and "category" in files[0]:
            return [_edge_impulse(path, file) for file in files]
        if isinstance(document.get("labels"), dict):
            return _fiftyone(path, document)
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is like a labelling tool's export, but lacks {error}. Export it again."
        ) from None
    return None


def from_cvat(path: str, text: str) -> list[Record]:
    try:
        root = ElementTree.fromstring(text.lstrip())
    except ElementTree.ParseError as error:
        raise UserError(f"{path} is not valid XML: {error}. Export it again.") from None
    images = [x for x in root if x.tag.lower() == "image"]
    tags = [
        [_lowered(x.attrib).get("label") for x in it if x.tag.lower() == "tag"] for it in images
    ]
    if not any(tags):
        raise (NoImageLabels if images else UserError)(
            f"{path} gives no image a <tag>. Of XML files, only CVAT's export for images is read, "
            "and its boxes and shapes are no labels of a whole image."
        )
    records = []
    for image, labels in zip(images, tags):
        fields = _lowered(image.attrib)
        label = list(dict.fromkeys(labels)) or None
        records.append({"path": fields.get("name"), "label": label, "subset": fields.get("subset")})
    return records


def _lowered(value: Any) -> Any:
    return {key.lower(): x for key, x in value.items()} if isinstance(value, dict) else value


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_task(item: Any) -> bool:
    item = _lowered(item)
    has_data = isinstance(item, dict) and isinstance(item.get("data"), dict)
    return has_data and isinstance(item.get("annotations", item.get("completions")), list)


def _label_studio(path: str, tasks: Sequence[Mapping[str, Any]]) -> list[Record]:
    """The tasks' choices. Predictions, drafts and cancelled annotations are skipped."""
    answered = [list(_annotations(task)) for task in tasks]
    controls = list(dict.fromkeys(name for each in answered for x in each for name in x))
    if not controls:
        raise NoImageLabels(
            f"{path} has no choices: its tasks are not annotated, or only with boxes and shapes, "
            "which are no labels of a whole image."
        )
    several = any(len(labels) > 1 for each in answered for x in each for labels in x.values())
    headings = {name: name if len(controls) > 1 else "label" for name in controls}
    records, disputed = [], []
    for task, each in zip(tasks, answered):
        data = {name: x for name, x in task["data"].items() if name not in headings.values()}
        distinct = [x for n, x in enumerate(each) if x not in each[:n]]
        if len(distinct) > 1:
            disputed.append(f"{next(iter(data.values()), '')} (task {task.get('id')})")
        # Among several labels, rows would be joined and a blank would mean that none applies.
        if len(distinct) == 1 or not several:
            for answers in distinct or [{}]:
                cells = {headings[name]: _cell(answers.get(name)) for name in controls}
                records.append({**data, **cells})
    if disputed:
        log.warning(
            f"The annotators of {path} disagree on {len(disputed):,} images, which are left out "
            f"until they agree or one annotation is the ground truth: {some(disputed)}."
        )
    return records


def _annotations(task: Mapping[str, Any]) -> Iterator[_Answers]:
    notes = [_lowered(x) for x in task.get("annotations", task.get("completions"))]
    notes = [x for x in notes if not (x.get("was_cancelled") or x.get("skipped"))]
    for note in [x for x in notes if x.get("ground_truth")] or notes:
        answers: _Answers = {}
        for result in map(_lowered, note.get("result") or ()):
            value = _lowered(result.get("value") or {})
            if value.keys() & {"x", "points", "rle"}:  # Of a region.
                continue
            given = [*value.get("choices", ()), *(x[-1] for x in value.get("taxonomy", ()))]
            given += [value[kind] for kind in ("rating", "number") if kind in value]
            if given:
                answers[result.get("from_name", "label")] = sorted(given)
        if answers:
            yield answers


def _cell(labels: list[Any] | None) -> Any:
    """The labels as a list, but a lone number as itself, for --regression."""
    return labels[0] if labels and len(labels) == 1 and not isinstance(labels[0], str) else labels


def _fiftyone(path: str, document: Mapping[str, Any]) -> list[Record]:
    classes = document.get("classes")

    def name(target: Any) -> Any:
        if isinstance(target, dict) and "bounding_box" in target:
            raise NoImageLabels(f"{path} holds boxes, which are no labels of a whole image.")
        target = _lowered(target)["label"] if isinstance(target, dict) else target
        return classes[target] if classes and isinstance(target, int) else target

    given = {stem: x for stem, x in document["labels"].items() if x is not None}
    several = any(isinstance(x, list) and len(x) != 1 for x in given.values())
    cells = {
        stem: _cell([name(target) for target in (x if isinstance(x, list) else [x])])
        for stem, x in given.items()
    }
    return [{"path": x, "label": cells.get(x)} for x in (given if several else document["labels"])]


def _edge_impulse(path: str, file: Mapping[str, Any]) -> Record:
    """Its category is the split. The category split leaves that to the reader."""
    label = file.get("label")
    if file.get("boundingBoxes") and not label:
        raise NoImageLabels(f"{path} holds boxes, which are no labels of a whole image.")
    category = "training" if file["category"] == "split" else file["category"]
    name = label.get("label") if isinstance(label, dict) else label
    return {"path": file["path"], "label": name, "split": category}


def _coco(lists: Mapping[str, Any]) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in lists["categories"]}
    labels: dict[Any, dict[str, None]] = {}
    for note in lists["annotations"]:
        labels.setdefault(note["image_id"], {})[names[note["category_id"]]] = None
    for image in lists["images"]:
        yield {**image, "label": list(labels.get(image["id"], ())) or None}
