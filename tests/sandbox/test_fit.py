import json

from tests.helpers.memory.models import LLAMA_70B


def test_a_laptop_has_the_login_node_read_the_clusters_copy_of_a_model(laptop, login):
    config = login.write("copy/config.json", json.dumps(LLAMA_70B))
    laptop.cluster(models={"org/model": str(config.parent)})
    (role,) = laptop.cli("fit", laptop.recipe(), "--cluster=site", "--json").json["roles"]
    assert role["fits"] and round(role["weights_gib_per_gpu"]) == 131
