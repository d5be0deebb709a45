"""`lowdim inspect`: print the statistics of a table, and recommend a method."""

from lowdim.cli import options
from lowdim.cli.messages import print_result


def run_inspect(
    data_path: options.DataPath,
    *,
    seed: options.Seed = None,
    n_jobs: options.ThreadCount = None,
    as_json: options.JsonFlag = False,
    feature_options: options.FeatureOptions,
    read_options: options.ReadOptions,
) -> None:
    """Describe DATA, and suggest how to embed it.

    It prints the size, the duplicates, the PCA spectrum, the intrinsic dimension and the reach.
    """
    from lowdim.cli import inputs
    from lowdim.cli.diagnostics import compute_diagnostics
    from lowdim.cli.recommendations import format_diagnostics, format_recommendations
    from lowdim.io.tables.blocks import RemoteRows
    from lowdim.io.tables.preprocessing import describe_dominant_column

    selection = inputs.build_column_selection(feature_options)
    table, X, _ = inputs.load_model_input(data_path, selection, read_options, feature_options.scale)
    assert not isinstance(X, RemoteRows)
    with inputs.limit_remaining_memory(table, X, read_options):
        diagnostics = compute_diagnostics(X, table, seed, n_jobs)
    if not feature_options.scale and (warning := describe_dominant_column(table)):
        suggestions = [warning, "These statistics mostly describe that column, so inspect again."]
    else:
        suggestions = format_recommendations(diagnostics)
    lines = [*format_diagnostics(diagnostics), "", "Suggestions"]
    lines += [f"- {suggestion}" for suggestion in suggestions]
    result = inputs.summarize_input(table) | diagnostics.to_json_dict()
    print_result(result | {"suggestions": suggestions}, lines, as_json)
