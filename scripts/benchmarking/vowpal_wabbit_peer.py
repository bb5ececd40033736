"""Vowpal Wabbit as a peer of `dist-logreg train`. `file_peers` describes the arguments."""

import sys

import vowpalwabbit


def main(path: str, held_out_path: str, model_path: str, variant: str, pass_count: str) -> None:
    common = ["--quiet", "--loss_function", "logistic"]
    arguments = [*common, "-d", path, "-f", model_path, *variant.split()]
    if int(pass_count) > 1:  # later passes read a binary cache, which the first one writes
        arguments += ["--passes", pass_count, "--holdout_off"]
        arguments += ["--kill_cache", "--cache_file", f"{model_path}.cache"]
    vowpalwabbit.Workspace(arg_list=arguments).finish()
    print("saved", flush=True)
    arguments = [*common, "--testonly", "-d", held_out_path, "-i", model_path]
    workspace = vowpalwabbit.Workspace(arg_list=arguments)
    print(workspace.get_sum_loss() / workspace.get_weighted_examples())


if __name__ == "__main__":
    main(*sys.argv[1:])
