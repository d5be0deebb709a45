"""Options that several commands share. Typer derives a flag from each field's name."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

DataPath = Annotated[
    Path,
    Argument(
        metavar="DATA",
        help="CSV, TSV, a Parquet file or directory, .xlsx, .h5ad, .npy, .npz or .mtx.",
    ),
]
ColorColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="Color by this column or gene. It is not used as a feature."),
]
PlotPath = Annotated[
    Path | None, Option(metavar="FILE", help="Write a plot: .png, .pdf, .svg or .jpg.")
]
MetricName = Annotated[
    str | None, Option(metavar="NAME", help="The distance between rows. [default: euclidean]")
]
Seed = Annotated[
    int | None,
    Option(min=0, max=2**32 - 1, metavar="N", help="The random seed, for a reproducible result."),
]
ThreadCount = Annotated[
    int | None, Option(metavar="N", help="The number of threads. [default: all cores]")
]
DeviceName = Annotated[
    str | None, Option(metavar="NAME", help="The compute device, such as cpu or cuda.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print the results as JSON.")]
SelectedColumns = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Use only these columns: a,b or a pattern such as 'px*'."),
]
IncludedColumns = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Also use these columns, even if they resemble IDs or labels."),
]
ExcludedColumns = Annotated[
    list[str] | None,
    Option(metavar="NAMES", help="Exclude these columns from the features and the HTML page."),
]


@dataclass(frozen=True)
class OutputOptions:
    """The output files of an embedding."""

    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write the embedding: .csv, .tsv, .parquet, .npy or .h5ad.",
        ),
    ] = None
    plot: PlotPath = None
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write an interactive page that works offline.")
    ] = None
    html_columns: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help="Add these columns to the page, even if excluded or hidden."),
    ] = None
    color: ColorColumn = None
    verbatim: Annotated[
        bool, Option("--verbatim", help="Do not escape text that resembles a spreadsheet formula.")
    ] = False


@dataclass(frozen=True)
class EstimatorOptions:
    """An estimator's parameters. None selects the estimator's default."""

    seed: Seed = None
    n_components: Annotated[
        int | None, Option(min=1, metavar="N", help="The embedding's dimension. [default: 2]")
    ] = None
    n_neighbors: Annotated[
        int | None,
        Option(min=2, metavar="N", help="Neighbors per row. More favors global structure."),
    ] = None
    metric: MetricName = None
    min_dist: Annotated[
        float | None, Option(min=0, metavar="X", help="UMAP: smaller gives denser clusters.")
    ] = None
    perplexity: Annotated[
        float | None, Option(min=0, metavar="X", help="t-SNE: larger favors global structure.")
    ] = None
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any other parameter, such as densmap=true."),
    ] = None
    n_jobs: ThreadCount = None
    device: DeviceName = None


@dataclass(frozen=True)
class ClusterOptions:
    """The optional Dask cluster whose workers read DATA."""

    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")
    ] = None
    workers: Annotated[
        int | None, Option(min=1, metavar="N", help="Run on a Dask cluster of N local processes.")
    ] = None

    @property
    def is_enabled(self) -> bool:
        return self.scheduler is not None or self.workers is not None


@dataclass(frozen=True)
class FeatureOptions:
    """The selection and the scaling of the features."""

    columns: SelectedColumns = None
    include: IncludedColumns = None
    exclude: ExcludedColumns = None
    scale: Annotated[
        bool, Option("--scale", help="Standardize the columns, so that their units have no effect.")
    ] = False


@dataclass(frozen=True)
class ReadOptions:
    """How to read DATA. A format option that is None is inferred from the file."""

    max_memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The memory limit, such as 4GB. [default: available memory]"),
    ] = None
    missing: Annotated[
        Literal["drop", "mean"] | None,
        Option(help="Drop the rows with missing values, or impute the column mean."),
    ] = None
    use_rep: Annotated[
        str | None,
        Option(metavar="NAME", help=".h5ad: X or a key of obsm. By default the PCA, or else X."),
    ] = None
    layer: Annotated[str | None, Option(metavar="NAME", help=".h5ad: use this layer.")] = None
    array: Annotated[
        str | None, Option(metavar="NAME", help=".npz: the matrix. By default X, or the only one.")
    ] = None
    transpose: Annotated[
        bool | None,
        Option("--transpose/--no-transpose", help="Whether the columns of DATA are the samples."),
    ] = None
    sheet: Annotated[
        str | None, Option(metavar="NAME", help="Excel: the sheet. By default the largest.")
    ] = None
    separator: Annotated[
        str | None, Option(metavar="CHAR", help="CSV: the field separator, such as ';' or 'tab'.")
    ] = None
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="CSV: the encoding, such as cp1251.")
    ] = None
    decimal: Annotated[
        str | None, Option(metavar="CHAR", help="The decimal mark of numbers in text, '.' or ','.")
    ] = None
    header: Annotated[
        bool | None,
        Option("--header/--no-header", help="CSV, Excel: whether the first row is a header."),
    ] = None
    skip_rows: Annotated[
        int | None, Option(min=0, metavar="N", help="CSV, Excel: skip N lines above the table.")
    ] = None
    skip_footer: Annotated[
        int | None, Option(min=0, metavar="N", help="CSV, Excel: skip N lines below the table.")
    ] = None


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees the fields of each dataclass parameter as options."""
    parameters = inspect.signature(command).parameters
    fields_by_group = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in parameters.items()
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation)
    }
    flat_parameters = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in fields_by_group.get(name, {name: parameter}).values()
    ]

    @functools.wraps(command)
    def run_with_groups(**arguments: Any) -> None:
        for name, fields in fields_by_group.items():
            group_class = parameters[name].annotation
            arguments[name] = group_class(**{field: arguments.pop(field) for field in fields})
        command(**arguments)

    vars(run_with_groups)["__signature__"] = inspect.Signature(flat_parameters)
    run_with_groups.__annotations__ = {
        parameter.name: parameter.annotation for parameter in flat_parameters
    }
    return run_with_groups
