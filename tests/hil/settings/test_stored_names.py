"""A resume compares the stored names of objects, so no release may change them."""

from pathlib import Path

from pydantic import create_model

from hil.learning.algorithms import ALGORITHMS, FedProx
from hil.schemes.registry import BUILT_IN_SCHEMES, make_scheme
from hil.settings.objects import get_stored_name


def test_built_in_objects_have_the_names_that_release_0_2_0_stored():
    earlier_defaults = {"noma": {"coding": "ldpc"}, "orthogonal": {"coding": "ldpc"}}
    objects = [make_scheme({"kind": kind} | earlier_defaults.get(kind, {})) for kind in BUILT_IN_SCHEMES]
    objects += [cls() for cls in ALGORITHMS.values()]
    stored_names = Path(__file__).with_name("stored-names.txt").read_text().splitlines()
    assert set(stored_names) <= set(map(get_stored_name, objects))


def test_a_new_built_in_key_is_omitted_at_its_default_but_a_custom_key_is_not():
    built_in = create_model("FedProx", __base__=FedProx, __module__=FedProx.__module__, warmup=(int, 0))
    custom = create_model("Custom", __base__=built_in, __module__="study", decay=(float, 0.5))
    assert get_stored_name(built_in()) == get_stored_name(FedProx())
    assert get_stored_name(custom()) == "<Custom(mu=0.01, decay=0.5)>"
    assert get_stored_name(custom(warmup=2)) == "<Custom(mu=0.01, warmup=2, decay=0.5)>"
