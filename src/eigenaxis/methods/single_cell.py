"""PCA of an AnnData object with scanpy's arguments and entries. This module is ``eigenaxis.pp``.

``use``, ``mask`` and ``out`` each take an `anndata.acc` accessor, such as ``A.obsm["pca"]``, or its
string form, ``"obsm.pca"``.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NamedTuple,
    Protocol,
    TypedDict,
    Unpack,
    overload,
)

import numpy as np
from numpy.typing import DTypeLike, NDArray

from eigenaxis._typing import (
    FloatArray,
    MissingGenesOption,
    SupportsArray,
    SupportsShape,
    SvdSolver,
)
from eigenaxis.backends import is_sparse
from eigenaxis.backends.block import Array, Block, Names, NativeArray
from eigenaxis.backends.namespace import find_array_device, to_array
from eigenaxis.errors import DataError, OptionError
from eigenaxis.fitting import fit_source
from eigenaxis.io.options import File
from eigenaxis.model.postprocess import compute_centred_variances
from eigenaxis.solvers.options import Options
from eigenaxis.sources import open_source
from eigenaxis.sources.base import Source
from eigenaxis.sources.column_subset import ColumnSubsetSource
from eigenaxis.validation import allow_choices, validate_option

if TYPE_CHECKING:
    from anndata.acc import AdRef, RefAcc

__all__ = ["PcaResult", "pca", "project"]

# scanpy's default number of components.
_DEFAULT_COMPONENT_COUNT = 50

type _Accessor = str | AdRef[Any, Any] | RefAcc[Any, Any, Any]
type _Mask = _Accessor | Sequence[bool] | SupportsArray | None
type _Output = _Accessor | Mapping[str, _Accessor]


class _AnnData(Protocol):
    """An AnnData object, matched by structure because anndata is optional."""

    @property
    def obsm(self) -> Any: ...


class _Options(TypedDict, total=False):
    """The keywords of `pca` that do not affect the type of its result."""

    use: _Accessor | None
    zero_center: bool | None
    svd_solver: SvdSolver | None
    chunked: bool
    chunk_size: int | None
    rng: object
    mask: _Mask
    dtype: DTypeLike
    key_added: str | None
    layer: str | None
    obsm: str | None
    mask_var: _Mask
    use_highly_variable: bool | None
    random_state: object
    device: object


class _DefaultMask:
    def __repr__(self) -> str:
        return '<"var.highly_variable", if var has it>'


_DEFAULT_MASK: Any = _DefaultMask()


class PcaResult(NamedTuple):
    """The result of ``pca(adata, out=True)``.

    Attributes
    ----------
    embedding : array of shape (n_cells, n_comps)
        The scores. It is a Dask array if the input is one.
    loadings : ndarray of shape (n_genes, n_comps)
        The components, with zeros for the genes that the mask excludes.
    """

    embedding: FloatArray
    loadings: FloatArray


@overload
def pca(
    data: _AnnData, n_comps: int | None = None, *, out: Literal[True], **options: Unpack[_Options]
) -> PcaResult: ...
@overload
def pca[T: _AnnData](
    data: T,
    n_comps: int | None = None,
    *,
    copy: Literal[True],
    out: _Output | Literal[False] = False,
    **options: Unpack[_Options],
) -> T: ...
@overload
def pca(
    data: _AnnData,
    n_comps: int | None = None,
    *,
    copy: Literal[False] = False,
    out: _Output | Literal[False] = False,
    **options: Unpack[_Options],
) -> None: ...
@overload
def pca(
    data: NDArray[Any],
    n_comps: int | None = None,
    *,
    return_info: Literal[False] = False,
    **options: Unpack[_Options],
) -> FloatArray: ...
@overload
def pca(
    data: NDArray[Any],
    n_comps: int | None = None,
    *,
    return_info: Literal[True],
    **options: Unpack[_Options],
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]: ...
@overload
def pca(
    data: SupportsShape | Sequence[Any],
    n_comps: int | None = None,
    *,
    return_info: bool = False,
    copy: bool = False,
    out: _Output | bool = False,
    **options: Unpack[_Options],
) -> Any: ...
def pca(
    data: Any,
    n_comps: int | None = None,
    *,
    use: _Accessor | None = None,
    zero_center: bool | None = True,
    svd_solver: SvdSolver | None = None,
    chunked: bool = False,
    chunk_size: int | None = None,
    rng: object = None,
    return_info: bool = False,
    mask: _Mask = _DEFAULT_MASK,
    dtype: DTypeLike = "float32",
    out: _Output | bool = False,
    key_added: str | None = None,
    copy: bool = False,
    layer: str | None = None,
    obsm: str | None = None,
    mask_var: _Mask = None,
    use_highly_variable: bool | None = None,
    random_state: object = 0,
    device: object = None,
) -> Any:
    """Compute the exact PCA of a cells × genes matrix, as a replacement for ``scanpy.pp.pca``.

    It sets ``obsm["X_pca"]``, ``varm["PCs"]`` and ``uns["pca"]`` as scanpy does. It also sets
    ``uns["pca_model"]``, which holds the certificate and what `project` needs.

    Parameters
    ----------
    data : AnnData or matrix
        Cells by genes. It may be backed by a file, or hold a Dask array.
    n_comps : int, optional
        By default 50, or one fewer than the number of cells or of genes if that is less.
    use : accessor or str, optional
        The matrix to fit in place of ``X``, such as ``A.layers["counts"]`` or ``"obsm.protein"``.
    zero_center : bool
        False gives a truncated SVD.
    mask : accessor, str, array of bool or None
        The genes to use, such as ``"var.selected"``, or None for all. By default the highly
        variable ones, if they are marked.
    dtype : dtype, default "float32"
        The dtype of the scores.
    out : accessor, str, mapping or bool
        Where to write: ``"obsm.KEY"`` uses that key in ``obsm``, ``varm`` and ``uns``, and a
        mapping has an accessor for ``"embedding"`` and optionally one for ``"loadings"``. True
        writes nothing, and returns a `PcaResult`.
    return_info : bool
        For matrix input, return the components, variance ratios and variances after the scores.
    copy : bool
        Return a copy of the AnnData object with the results, instead of modifying ``data``.
    key_added, layer, obsm, mask_var, use_highly_variable : optional
        scanpy's older forms of ``out``, ``use`` and ``mask``, which take plain keys. None means
        that the argument is not given.
    svd_solver, chunked, chunk_size, rng, random_state
        Accepted for compatibility with scanpy and ignored, except that ``chunked`` forces centring.
    device : optional
        A GPU, such as ``"cuda"``, through which to stream the matrix, as in `eigenaxis.fit`.

    Returns
    -------
    None, AnnData, PcaResult, array or tuple
        For an AnnData object: None, the copy with ``copy=True``, or a `PcaResult` with
        ``out=True``. For a matrix: the scores, or a tuple with ``return_info=True``.

    References
    ----------
    Wolf, F. A., Angerer, P. and Theis, F. J. (2018). SCANPY: large-scale single-cell gene
    expression data analysis. *Genome Biology*, 19, 15.

    Examples
    --------
    >>> import anndata
    >>> import numpy as np
    >>> import eigenaxis as ea
    >>> adata = anndata.AnnData(np.array([[2.0, 1.0], [4.0, 5.0], [6.0, 3.0]]))
    >>> ea.pp.pca(adata, 1)
    >>> adata.uns["pca"]["variance_ratio"].round(6)
    array([0.75])
    """
    is_anndata = hasattr(data, "obsm")
    if isinstance(data, str | os.PathLike):
        raise DataError('Pass an AnnData object, such as anndata.read_h5ad(path, backed="r").')
    if not is_anndata:
        for name in _list_set_arguments(use=use, obsm=obsm, out=out or None, key_added=key_added):
            raise OptionError(f"{name} needs an AnnData object, got {type(data).__name__}.")
        data = data if hasattr(data, "shape") else np.asarray(data)
    _require_exclusive(use=use, layer=layer, obsm=obsm)
    _require_exclusive(out=None if out is False else out, key_added=key_added)
    if out is True and copy:
        raise OptionError("out=True writes nothing, so there is nothing to copy. Omit copy=True.")
    if use is not None:
        layer, obsm = _resolve_input(use)
    keys = _get_output_keys(key_added)
    if not isinstance(out, bool):
        keys = _resolve_output(out, has_gene_loadings=obsm is None)

    mask = _merge_masks(data, mask, mask_var, use_highly_variable, obsm)
    columns = _to_gene_indices(data, mask)
    data = data.copy() if is_anndata and copy else data
    source = _open_genes(data, layer, columns) if obsm is None else _open_embedding(data, obsm)
    if device is not None:
        from eigenaxis.sources.device_stream import stream_through_device

        source = stream_through_device(source, device)
    if n_comps is None:
        max_count = min(data.shape[0], source.metadata.column_count) - 1
        n_comps = max(min(_DEFAULT_COMPONENT_COUNT, max_count), 1)

    is_centred = chunked or zero_center is None or bool(zero_center)
    fit = fit_source(source, Options(n_comps, center=is_centred, ddof=int(is_centred)))
    model, scores = fit.model, _to_scores(fit.compute_scores(), dtype)
    variances, variance_ratios = model.deviations**2, model._host_variance_ratios
    if not is_centred:
        variances, variance_ratios = compute_centred_variances(model, source)
    components = model.directions.copy()
    variances = variances.astype(components.dtype)
    variance_ratios = variance_ratios.astype(components.dtype)
    if not is_anndata:
        return (scores, components, variance_ratios, variances) if return_info else scores

    loadings = components.T.copy()
    if columns is not None:
        loadings = np.zeros((data.n_vars, len(components)))
        loadings[columns] = components.T
    if out is True:
        return PcaResult(scores, loadings)
    parameters = {
        "zero_center": zero_center,
        "use_highly_variable": isinstance(mask, str) and mask == "highly_variable",
        "mask_var": mask if isinstance(mask, str | None) else np.asarray(mask),
        **({} if layer is None else {"layer": layer}),
        **({} if obsm is None else {"obsm": obsm}),
    }
    data.obsm[keys.obsm] = scores
    data.uns[keys.uns] = {
        "params": parameters,
        "variance": variances,
        "variance_ratio": variance_ratios,
    }
    if obsm is not None:
        data.uns[keys.uns]["components"] = loadings
    elif keys.varm is not None:
        data.varm[keys.varm] = loadings
    data.uns[f"{keys.uns}_model"] = {
        **({"genes": np.array(_get_gene_names(data, columns), object)} if obsm is None else {}),
        "mean": model.centre.high.copy(),
        "components": components,
        "variance": variances.copy(),
        "certificate": {
            name: getattr(model.certificate, name)
            for name in ("ok", "solver", "passes", "residuals", "variance_errors", "orthogonality")
        },
    }
    return data if copy else None


@overload
def project[T: _AnnData](
    query: T,
    reference: _AnnData,
    *,
    missing_genes: MissingGenesOption = "error",
    layer: str | None = None,
    key: str | None = None,
    copy: Literal[True],
) -> T: ...
@overload
def project(
    query: _AnnData,
    reference: _AnnData,
    *,
    missing_genes: MissingGenesOption = "error",
    layer: str | None = None,
    key: str | None = None,
    copy: Literal[False] = False,
) -> None: ...
@overload
def project[T: _AnnData](
    query: T,
    reference: _AnnData,
    *,
    missing_genes: MissingGenesOption = "error",
    layer: str | None = None,
    key: str | None = None,
    copy: bool,
) -> T | None: ...
def project(
    query: Any,
    reference: Any,
    *,
    missing_genes: MissingGenesOption = "error",
    layer: str | None = None,
    key: str | None = None,
    copy: bool = False,
) -> Any:
    """Project new cells onto the components that `pca` fitted to a reference, in ``obsm["X_pca"]``.

    Parameters
    ----------
    query, reference : AnnData
        Normalised in the same way. Genes are matched by name, and extra query genes are ignored.
    missing_genes : {"error", "mean"}
        If the query lacks fitted genes, raise an error, or fill them with the reference's mean.
    layer : str, optional
        The query's layer. By default, the one that the reference was fitted on.
    key : str, optional
        The key in ``out`` or ``key_added`` of the reference's fit, and of the query's scores.
    copy : bool
        Return a copy of the query with the scores, instead of modifying ``query``.

    Returns
    -------
    AnnData or None
        The copy with ``copy=True``, and otherwise None.
    """
    validate_option("missing_genes", missing_genes, allow_choices(MissingGenesOption))
    obsm_key, _, uns_key = _get_output_keys(key)
    stored_model, summary = reference.uns.get(f"{uns_key}_model"), reference.uns.get(uns_key, {})
    # A later PCA by another library overwrites scanpy's entries, and leaves a stale model.
    variances = summary.get("variance")
    if stored_model is None or not np.array_equal(stored_model["variance"], variances):
        raise OptionError(
            f'The reference has no uns["{uns_key}_model"] that belongs to its uns["{uns_key}"]. '
            "Run eigenaxis.pp.pca on it first."
        )
    if (obsm := summary["params"].get("obsm")) is not None:
        raise OptionError(
            f'The reference was fitted on obsm["{obsm}"], and project matches genes. Use '
            f'eigenaxis.fit(reference.obsm["{obsm}"], n_comps).transform(query.obsm["{obsm}"]).'
        )
    gene_indices = _locate_genes(query, stored_model["genes"])
    _report_missing_genes(stored_model, gene_indices < 0, missing_genes)
    # A gene at its mean contributes 0 to every score, so filling it is the same as omitting it.
    present_indices = np.flatnonzero(gene_indices >= 0)
    present_indices = present_indices[np.argsort(gene_indices[present_indices])]
    query = query.copy() if copy else query
    layer = layer or summary["params"].get("layer")
    source = _open_genes(query, layer, gene_indices[present_indices])
    basis = np.ascontiguousarray(stored_model["components"].T[present_indices], np.float64)
    compute_scores = partial(_compute_scores, basis, stored_model["mean"][present_indices] @ basis)
    dtype = reference.obsm[obsm_key].dtype if obsm_key in reference.obsm else np.float32
    query.obsm[obsm_key] = source.collect_rows(compute_scores, tuple(range(basis.shape[1])), dtype)
    return query if copy else None


def __dir__() -> list[str]:
    return list(__all__)


def _compute_scores(basis: Array, bias: Array, block: Block) -> NativeArray:
    block.require_finite()
    origin = None if block.integer_offset is None else -block.integer_offset
    return block.project(origin, basis, bias)


def _locate_genes(query: Any, genes: Array) -> Array:
    """Return the query's column index for each of ``genes``, or −1 if the gene is missing."""
    names = query.var_names
    shared_indices = np.flatnonzero(names.isin(genes))
    if names[shared_indices].has_duplicates or len(set(genes)) < len(genes):
        raise DataError(
            "Genes are matched by name, and some names are repeated. Call var_names_make_unique() "
            "on the query, and on the reference before its PCA."
        )
    return np.append(shared_indices, -1)[names[shared_indices].get_indexer(genes)]


def _report_missing_genes(stored_model: Any, is_missing: Array, missing_genes: str) -> None:
    """Raise or warn, according to ``missing_genes``, if the query lacks any fitted genes."""
    if not is_missing.any():
        return
    examples = ", ".join(f'"{name}"' for name in stored_model["genes"][is_missing][:3])
    components = stored_model["components"]
    loading_fraction = np.square(components[:, is_missing]).sum() / len(components)
    description = (
        f"The query lacks {is_missing.sum():,} of the {len(is_missing):,} fitted genes, such as "
        f"{examples}. They hold {loading_fraction:.1%} of the squared loadings."
    )
    if is_missing.all():
        raise DataError(f"{description} Check that both use the same kind of name, symbols or ids.")
    if missing_genes == "error":
        raise DataError(
            f'{description} Pass missing_genes="mean" to give them the reference\'s mean.'
        )
    warnings.warn(f"{description} They were given the reference's mean.", stacklevel=3)


class _OutputKeys(NamedTuple):
    """The keys of the scores, of the loadings (None if they are not written) and of the summary."""

    obsm: str
    varm: str | None
    uns: str


def _get_output_keys(key: str | None) -> _OutputKeys:
    """Return the keys for ``key_added=key``."""
    return _OutputKeys("X_pca", "PCs", "pca") if key is None else _OutputKeys(key, key, key)


def _resolve_output(out: Any, has_gene_loadings: bool) -> _OutputKeys:
    """Return the keys for an ``out`` that is an accessor, or a mapping of outputs to accessors."""
    if not isinstance(out, Mapping):
        key = _get_multi_key("out", out, "obs")
        return _OutputKeys(key, key if has_gene_loadings else None, key)
    outputs = ["embedding", "loadings"] if has_gene_loadings else ["embedding"]
    if "embedding" not in out or not out.keys() <= set(outputs):
        raise OptionError(
            f'The keys of out must include "embedding" and be among {outputs}, got {list(out)}.'
        )
    key = _get_multi_key('out["embedding"]', out["embedding"], "obs")
    varm = _get_multi_key('out["loadings"]', out["loadings"], "var") if "loadings" in out else None
    return _OutputKeys(key, varm, "pca" if key == "X_pca" else key)


def _resolve_input(use: Any) -> tuple[str | None, str | None]:
    """Return ``use`` as the arguments ``(layer, obsm)``. Both are None for ``X``."""
    from anndata.acc import LayerAcc, MultiAcc

    match _parse_accessor(use):
        case LayerAcc(k=key, scope=None):
            return key, None
        case MultiAcc(dim="obs", k=key, scope=None):
            return None, key
    raise OptionError(f'use must be "X", "layers.KEY", "obsm.KEY" or its accessor, got {use!r}.')


def _resolve_mask(adata: Any, mask: Any) -> str | Array:
    """Return the name of the ``var`` column that ``mask`` refers to, or else its values."""
    from anndata.acc import AdRef, MetaAcc

    match _parse_accessor(mask):
        case AdRef(MetaAcc(dim="var", scope=None), str(column)):
            return column
        case AdRef() as reference if set(reference.dims) == {"var"}:
            if reference not in adata:
                raise OptionError(f"mask refers to {reference!r}, which adata does not have.")
            return np.asarray(adata[reference])
    raise OptionError(
        f'mask must refer to one value per gene, as "var.highly_variable" does, got {mask!r}.'
    )


def _is_accessor(value: Any) -> bool:
    """Return whether ``value`` is an accessor or a string, without importing anndata."""
    return isinstance(value, str) or type(value).__module__.startswith("anndata.acc")


def _get_multi_key(parameter: str, value: Any, dim: str) -> str:
    """Return the key of an accessor into ``obsm`` or ``varm``."""
    from anndata.acc import MultiAcc

    accessor = _parse_accessor(value)
    if not isinstance(accessor, MultiAcc) or (accessor.dim, accessor.scope) != (dim, None):
        raise OptionError(f'{parameter} must be "{dim}m.KEY" or its accessor, got {value!r}.')
    return str(accessor.k)


def _parse_accessor(value: Any) -> Any:
    """Return the accessor for a string, or None if it is malformed. Other values pass through."""
    from anndata.acc import A

    return A.resolve(value, strict=False) if isinstance(value, str) else value


def _list_set_arguments(**arguments: Any) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]


def _require_exclusive(**arguments: Any) -> None:
    if len(names := _list_set_arguments(**arguments)) > 1:
        raise OptionError(f"{' and '.join(names)} are incompatible. Pass only one.")


def _merge_masks(
    data: Any, mask: Any, mask_var: Any, use_highly_variable: bool | None, obsm: str | None
) -> Any:
    """Return the mask that is in effect: the name of a ``var`` column, an array, or None."""
    is_anndata, is_default = hasattr(data, "obsm"), mask is _DEFAULT_MASK
    mask = None if is_default else mask
    _require_exclusive(mask=mask, mask_var=mask_var, use_highly_variable=use_highly_variable)
    _require_exclusive(
        obsm=obsm, mask=mask, mask_var=mask_var, use_highly_variable=use_highly_variable or None
    )
    if mask_var is not None:
        mask = mask_var
    elif use_highly_variable is not None:
        return "highly_variable" if use_highly_variable else None
    elif is_default and is_anndata and obsm is None and "highly_variable" in data.var:
        return "highly_variable"
    is_column_name = mask is mask_var and isinstance(mask, str)
    if is_anndata and _is_accessor(mask) and not is_column_name:
        return _resolve_mask(data, mask)
    return mask


def _to_gene_indices(data: Any, mask: Any) -> Array | None:
    """Return the indices of the genes that ``mask`` selects, or None if ``mask`` is None."""
    if mask is None:
        return None
    if _is_accessor(mask):
        if not hasattr(data, "obsm") or mask not in data.var:
            raise OptionError(
                f'There is no column "{mask}" in adata.var. Add it, or pass mask as an array.'
            )
        mask = data.var[mask]
    elif (names := getattr(data, "var_names", getattr(data, "columns", None))) is not None:
        import pandas as pd

        from eigenaxis.sources.frame import require_same_order

        require_same_order(
            pd.Index(names) if isinstance(names, list) else names, mask, "The entries of mask"
        )
    is_selected = np.asarray(mask)
    if is_selected.dtype != bool or is_selected.shape != (data.shape[1],):
        raise OptionError(
            f"mask must be boolean, with an entry for each of the {data.shape[1]:,} genes. "
            f"It holds {is_selected.dtype}, and has shape {is_selected.shape}."
        )
    if not is_selected.any():
        raise OptionError("mask keeps no genes. Mark some, or pass mask=None to use all.")
    return np.flatnonzero(is_selected)


def _open_embedding(adata: Any, key: str) -> Source:
    if key not in adata.obsm:
        raise OptionError(f'There is no obsm["{key}"]. The keys are: {list(adata.obsm)}.')
    return _open_genes(adata.obsm[key], None, None)


def _get_gene_names(adata: Any, columns: Array | None) -> Names:
    return tuple((adata.var_names if columns is None else adata.var_names[columns]).tolist())


def _is_device_matrix(data: Any) -> bool:
    return find_array_device(data) is not None or type(data).__module__.startswith("cupyx")


def _to_scores(scores: Any, dtype: Any) -> Any:
    """Return the scores as ``dtype``. GPU scores are copied to the host, like the loadings."""
    return (to_array(scores) if find_array_device(scores) else scores).astype(dtype, copy=False)


def _open_genes(data: Any, layer: str | None, columns: Array | None) -> Source:
    """Return a source for the genes at the sorted indices ``columns``, for any storage format."""
    is_anndata = hasattr(data, "obsm")
    if layer is not None and layer not in getattr(data, "layers", ()):
        layer_names = (
            ", ".join(f'"{name}"' for name in getattr(data, "layers", ()) if name) or "none"
        )
        raise OptionError(f'There is no layer "{layer}". The layers are: {layer_names}.')
    if not is_anndata:
        is_opened_as_is = is_sparse(data) or hasattr(data, "dask") or _is_device_matrix(data)
        matrix: Any = data if is_opened_as_is else np.asarray(data)
    else:
        matrix = data.X if layer is None else data.layers[layer]
    if matrix is None:
        raise DataError('adata.X is empty. Pass use="layers.KEY" for the layer with the data.')
    features = _get_gene_names(data, columns) if is_anndata else None
    if columns is not None and len(columns) == matrix.shape[1]:
        columns = None

    sparse_format = getattr(matrix, "format", None)
    if hasattr(matrix, "group"):  # a sparse matrix in a file
        group = matrix.group
        if sparse_format == "csr":
            return ColumnSubsetSource(matrix, columns, features, group["indptr"][:])
        if not hasattr(group, "file"):
            return open_source(matrix[:, slice(None) if columns is None else columns])
        # The file reader transposes a CSC matrix without loading it into memory.
        source = open_source(File(group.file.filename, dataset=group.name))
        if columns is None:
            return source
        select_columns = partial(Block.take_columns, indices=columns)
        return source.transform_blocks(select_columns, column_count=len(columns), features=features)
    is_on_disk = type(matrix).__module__.startswith(("h5py", "zarr"))
    if is_on_disk or (columns is not None and isinstance(matrix, np.ndarray)):
        return ColumnSubsetSource(
            matrix if is_on_disk else np.asarray(matrix), columns, features, None
        )
    if columns is not None and sparse_format == "csr" and is_sparse(matrix):
        return ColumnSubsetSource(matrix, columns, features, matrix.indptr)
    return open_source(matrix if columns is None else matrix[:, columns])
