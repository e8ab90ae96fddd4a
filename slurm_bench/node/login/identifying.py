"""Find out on the login node, before a job is queued, which weights, programs and images it would get."""

from concurrent.futures import ThreadPoolExecutor

from slurm_bench.common.workdir import resolve_cache
from slurm_bench.contract import login
from slurm_bench.contract.environment import Variables
from slurm_bench.contract.identity import Identity
from slurm_bench.contract.prefetch import Weights

# The imports are inside the functions, because every poll of the queue loads this module.


def resolve_revisions(request: login.ResolveRevisions, env: Variables) -> list[login.Revision]:
    """Return each model's commit on Hugging Face, and its commit in the cluster's cache."""
    from slurm_bench.node.prefetch import hub

    def resolve(weights: Weights) -> login.Revision:
        repository = hub.Repository(weights.in_cache(resolve_cache(request.workdir, env)), {**env, **request.secrets})
        return login.Revision(repository.commit_on_hub(), repository.known_commit)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(resolve, request.weights))


def read_identities(request: login.ReadIdentities, env: Variables) -> login.Identities:
    """Return the current identities of the cluster, the servers' dependencies and the images, for `--reuse`."""
    from slurm_bench.node.identity import dependencies, setup_env
    from slurm_bench.node.prefetch import images

    cache = resolve_cache(request.workdir, env)

    def read(question: login.IdentityQuery) -> Identity:
        process_env = setup_env.expand_folders(question.dependencies.env, cache)
        after_setup = setup_env.apply_changes({**env, **request.secrets, **process_env}, question.setup_env)
        return Identity(dependencies.IdentityReader(cache, after_setup, asks_the_hub=True).read(question.dependencies))

    expanded = [images.locate(image, cache) for image in request.images]
    with ThreadPoolExecutor(4) as pool:
        return login.Identities(
            cluster=dependencies.cluster_name(request.is_local, env),
            servers=list(pool.map(read, request.questions)),
            image_ids={image.name: images.current_id(image) for image in expanded},
        )
