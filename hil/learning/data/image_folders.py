"""Unifies the class indices of several torchvision `ImageFolder`s, each of which indexes only its subdirectories."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from hil.errors import InputError

_TRANSPARENT_WRAPPERS = (Subset, ConcatDataset, DataLoader)
"""Wrappers that are known to leave labels unchanged."""


def unify_classes(train: Any, test: Any) -> tuple[Any, Any, tuple[str, ...] | None]:
    """Return `train` and `test`, and None. If their class indices conflict, return reindexed copies and the names."""
    train_sets, test_sets = _find_image_folders(train), _find_image_folders(test)
    image_folders = {id(image_folder): image_folder for image_folder in train_sets + test_sets}
    if len(image_folders) < 2:
        return train, test, None
    class_maps = {
        key: dict(zip(_list_class_names(image_folder), _list_targets(image_folder), strict=True))
        for key, image_folder in image_folders.items()
    }
    pairs = {pair for class_map in class_maps.values() for pair in class_map.items()}
    labelled_pairs = {
        (name, _transform_target(image_folders[key], class_index))
        for key in image_folders
        for name, class_index in class_maps[key].items()
    }
    names = sorted({name for name, _ in pairs})
    is_transformed = labelled_pairs != pairs
    # Classes may share an index intentionally, if one data set already merges them.
    has_merged_classes = is_transformed or any(len(set(entry.values())) < len(entry) for entry in class_maps.values())
    if len(labelled_pairs) == len(names) and (
        has_merged_classes or len({class_index for _, class_index in pairs}) == len(names)
    ):
        return train, test, None
    train_names, test_names = (
        {name for image_folder in split_sets for name in class_maps[id(image_folder)]}
        for split_sets in (train_sets, test_sets)
    )
    if has_merged_classes or (train_names and test_names and train_names.isdisjoint(test_names)):
        raise _create_ambiguity_error()
    class_to_idx = {name: index for index, name in enumerate(names)}

    def renumber_classes(image_folder: Any) -> Any:
        relabeled_data_set = copy.copy(image_folder)
        relabeled_data_set.classes, relabeled_data_set.class_to_idx = names, class_to_idx
        relabeled_data_set.targets = [class_to_idx[name] for name in _list_class_names(image_folder)]
        relabeled_data_set.samples = relabeled_data_set.imgs = [
            (path, target) for (path, _), target in zip(image_folder.samples, relabeled_data_set.targets, strict=True)
        ]
        return relabeled_data_set

    return _replace_image_folders(train, renumber_classes), _replace_image_folders(test, renumber_classes), tuple(names)


def _create_ambiguity_error() -> InputError:
    return InputError(
        "the ImageFolders number their class directories differently, so either equal names or equal labels may "
        "denote one class; give all of them the same class directories, with allow_empty=True"
    )


def _is_image_folder(value: Any) -> bool:
    """Importing torchvision for an `isinstance` check would take seconds."""
    return any(base.__name__ == "DatasetFolder" for base in type(value).__mro__)


def _list_class_names(image_folder: Any) -> list[str]:
    """Return each sample's class directory. Unlike `class_to_idx`, it stays valid if a user edits `samples`."""
    root = Path(image_folder.root).expanduser()
    return [
        Path(path).relative_to(root).parts[0] if Path(path).is_relative_to(root) else Path(path).parent.name
        for path, _ in image_folder.samples
    ]


def _list_targets(image_folder: Any) -> list[int]:
    return [target for _, target in image_folder.samples]


def _transform_target(image_folder: Any, target: int) -> Any:
    if image_folder.target_transform is None:
        return target
    label = np.asarray(image_folder.target_transform(target))
    return label.item() if label.size == 1 else tuple(label.flat)


def _get_children(value: Any) -> dict[Any, Any]:
    """Return the entries or attributes of `value` that may hold data sets."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value)) if value and isinstance(value[0], Dataset | DataLoader) else {}
    if isinstance(value, Dataset | DataLoader):
        return {name: child for name, child in vars(value).items() if isinstance(child, Dataset | list | tuple)}
    return value if isinstance(value, dict) else {}


def _find_image_folders(value: Any, ancestors: tuple[int, ...] = ()) -> list[Any]:
    if _is_image_folder(value):
        return [value]
    children = () if id(value) in ancestors else _get_children(value).values()
    return [image_folder for child in children for image_folder in _find_image_folders(child, (*ancestors, id(value)))]


def _replace_image_folders(value: Any, transform: Callable[[Any], Any]) -> Any:
    if _is_image_folder(value):
        return transform(value)
    if not _find_image_folders(value):
        return value
    if not isinstance(value, list | tuple | dict) and type(value) not in _TRANSPARENT_WRAPPERS:
        raise _create_ambiguity_error()
    children = {key: _replace_image_folders(child, transform) for key, child in _get_children(value).items()}
    if isinstance(value, list | tuple | dict):
        return children if isinstance(value, dict) else list(children.values())
    wrapper = copy.copy(value)
    vars(wrapper).update(children)
    return wrapper
