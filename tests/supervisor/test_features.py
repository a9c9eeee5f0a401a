from selfright.contract.arrays import Array
from selfright.contract.images import ImageUnit
from selfright.supervisor.features import FeatureStore


def test_thousands_of_images_stay_within_the_bound_and_one_in_use_is_kept():
    array = Array("uint8", (100,), bytes(100))
    store, units = FeatureStore(capacity_bytes=1000), {"0": ImageUnit(array), "1": ImageUnit(array)}
    for key in range(5000):
        store.add(str(key), array)
        store.complete({"0": units["0"]})
        assert store.num_bytes <= 1000
    assert store.complete(units) == {"0": ImageUnit(None, features=array), "1": units["1"]}
