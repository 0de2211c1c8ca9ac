"""Resolve which scale each table is on, so that grades on different scales are never mixed."""

from drpipe.datasets.labels import Table
from drpipe.datasets.options import DataOptions
from drpipe.datasets.sources import Source
from drpipe.datasets.vocabulary import get_vocabulary
from drpipe.errors import InputError
from drpipe.targets import RETINOPATHY_SCALES, TARGETS, Target


def resolve_scales(sources: list[Source], options: DataOptions) -> tuple[Target, dict[Table, str]]:
    """The target, and each table's scale, which is translatable to that target."""
    target = options.build_target()
    if not (target and get_vocabulary(options)):
        target_name, scales = _resolve_retinopathy_scales(
            sources, options.scale, target.name if target else None
        )
        return target or TARGETS[target_name], scales
    scales = {}
    for table in (table for source in sources for table in source.tables):
        scale: str = options.scale or table.default_scale or ""
        if scale not in target.translations and _get_max_grade(table) >= len(target.grades):
            scale = next(iter(target.translations), "")
        scales[table] = scale if scale in target.translations else target.name
        _require_on_scale(table, TARGETS[scale] if scale in target.translations else target)
    return target, scales


def _resolve_retinopathy_scales(
    sources: list[Source], declared: str | None, target_name: str | None
) -> tuple[str, dict[Table, str]]:
    detected = {
        table: _detect_scale(table, declared) for source in sources for table in source.tables
    }
    max_grades = {source.name: max(map(_get_max_grade, source.tables)) for source in sources}
    widest_source = max(max_grades, key=max_grades.__getitem__)
    if target_name is None:
        candidates = list(dict.fromkeys(scale or "icdr" for scale in detected.values()))
        target_name = next(
            (
                candidate
                for candidate in candidates
                if all(_is_translatable(scale, candidate) for scale in candidates)
            ),
            candidates[0],
        )
    scales = {}
    for source in sources:
        for table in source.tables:
            scale = detected[table]
            if scale is None and max_grades[source.name] == 1 and max_grades[widest_source] > 1:
                raise InputError(
                    f"{table.title} has only grades 0 and 1, while {widest_source} goes up to "
                    f"{max_grades[widest_source]}. Say what they mean with --scale "
                    f"({', '.join(RETINOPATHY_SCALES)}), or write the grades' names."
                )
            if scale is None:
                scale = (
                    "icdr"
                    if max_grades[source.name] > 1 and _is_translatable("icdr", target_name)
                    else target_name
                )
            _require_on_scale(table, TARGETS[scale])
            _require_translation(table, scale, target_name)
            scales[table] = scale
    return target_name, scales


def translate_grade(grade: int, scale: str, target: Target) -> int:
    return grade if scale == target.name else target.translations[scale][grade]


def _is_translatable(scale: str, target_name: str) -> bool:
    return scale == target_name or scale in TARGETS[target_name].translations


def _get_max_grade(table: Table) -> int:
    return max((label.grade.value for label in table.effective_labels if label.grade), default=0)


def _detect_scale(table: Table, declared: str | None) -> str | None:
    named_scales = {
        row.grade.scale: row for row in table.effective_labels if row.grade and row.grade.scale
    }
    if len(named_scales) > 1:
        first, second, *_ = named_scales.values()
        raise InputError(
            f"{table.title} mixes two scales: {first.grade_text!r} and {second.grade_text!r}. "
            "Use one."
        )
    # The Messidor and ICDR scales use the same grade names.
    if named_scales and not (declared == "messidor" and "icdr" in named_scales):
        return table.layout.scale if table.layout.scale == "messidor" else next(iter(named_scales))
    # A public table may have been reduced to two classes with its header unchanged.
    if declared and len(TARGETS[declared].grades) == 2 and _get_max_grade(table) == 1:
        return declared
    return table.layout.scale or declared or table.default_scale


def _require_on_scale(table: Table, scale: Target) -> None:
    names = scale.grades
    invalid = [
        row for row in table.effective_labels if not row.grade or row.grade.value >= len(names)
    ]
    if invalid:
        row = invalid[0]
        location = f"{table.title}, row {row.row} ({row.image})" if row.row else table.title
        raise InputError(
            f"{location}: {row.grade_text!r} is not a grade on the {scale.name} scale"
            f"{f', nor are {len(invalid) - 1:,} more' if len(invalid) > 1 else ''}. "
            f"Write 0-{len(names) - 1}, a name ({', '.join(names)}) or 'ungradable', "
            "or leave it empty; or choose with --scale or --grade-column, or list your own grades "
            "with --target and --grades."
        )


def _require_translation(table: Table, scale: str, target_name: str) -> None:
    if not _is_translatable(scale, target_name):
        suggestions = " or ".join(
            f"--set task={target.name}"
            for target in TARGETS.values()
            if _is_translatable(scale, target.name)
        )
        raise InputError(
            f"{table.title} is graded on the {scale} scale, which cannot be translated to "
            f"{target_name}. Use {suggestions}, or leave this data out."
        )
