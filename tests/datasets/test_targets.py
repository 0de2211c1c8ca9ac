import random

import pytest
from upath import UPath

from drpipe.datasets.catalog import Catalog
from drpipe.datasets.discovery import discover_images
from drpipe.datasets.options import DataOptions
from drpipe.errors import InputError
from drpipe.targets import TARGETS, define_target

IMAGES = ("a.jpg", "b.jpg", "c.jpg")
GLAUCOMA = {"target": "glaucoma", "grades": "none, Suspect,definite", "refer_from": "suspect"}


def write_table(write_files, header, values):
    rows = [f"{image},{value}" for image, value in zip(IMAGES, values.split("|"), strict=True)]
    return write_files("d", *IMAGES, {"t.csv": "\n".join([f"image,{header}", *rows])})


@pytest.mark.parametrize(
    ("header", "values", "options", "expected"),
    [
        ("level,Glaucoma", "4,NONE|0,definite |1,-", GLAUCOMA, [0, 2, -1]),
        ("level,glaucoma_grade", "4,0|0,2.0|1,", GLAUCOMA, [0, 2, -1]),
        ("label", "suspect|ungradable|none", GLAUCOMA, [1, -1, 0]),
        ("cup", "none|suspect|none", GLAUCOMA | {"grade_column": "cup"}, [0, 1, 0]),
        ("none,suspect,definite", "0,0,1|1,0,0|0,1,0", GLAUCOMA, [2, 0, 1]),
        ("DR,drusen", "1,Y|1,false|0,1", {"target": "drusen"}, [1, 0, 1]),
        ("sharp", "yes|0|TRUE", {"target": "sharp", "grades": "yes,no"}, [0, 1, 0]),
        ("gradable", "1|0|1.0", {"target": "gradable", "grades": [1, 0]}, [0, 1, 0]),
        ("stage", "1|3|2", {"target": "stage", "grades": "1,2,3", "refer_from": 3}, [0, 2, 1]),
        ("x", "unknown|-|known", {"target": "x", "grades": "known,unknown"}, [1, -1, 0]),
        ("grade,Risk of macular edema", "4,0|0,2|1,1", {"target": "DME"}, [0, 2, 1]),
        ("grade,dme", "4,0|0,2|1,1", {"grade_column": "dme"}, [0, 2, 1]),
        ("Risk of macular edema", "0|1|1", {"target": "referable-oedema"}, [0, 0, 0]),
        ("DR_ICDR,macular_edema", "4,0|0,1|1,0", {"target": "referable-oedema"}, [0, 1, 0]),
        ("quality,DR_grade", "2,0|0,4|usable,1", {"target": "gradability"}, [2, 0, 1]),
        ("quality,gradable", "2,0|0,1|1,1", {"target": "gradability"}, [2, 0, 1]),
    ],
)
def test_labels_of_a_target(write_files, read_grades, header, values, options, expected):
    assert [*read_grades(write_table(write_files, header, values), **options).values()] == expected


def test_per_eye_columns(write_files, read_grades):
    table = "id,left_dr,right_dr,left_drusen,right_drusen\n7,4,0,no,yes"
    root = write_files("d", "7_left.jpg", "7_right.jpg", {"t.csv": table})
    assert read_grades(root, target="drusen") == {"7_left.jpg": 0, "7_right.jpg": 1}


def test_class_directories(write_files, read_grades):
    root = write_files("d", "None/a.jpg", "2_suspect/b.jpg", "definite/c.jpg")
    expected = {"None/a.jpg": 0, "2_suspect/b.jpg": 1, "definite/c.jpg": 2}
    assert read_grades(root, **GLAUCOMA) == expected
    root = write_files("e", "none/a.jpg", "suspect/b.jpg", "certain/c.jpg")
    with pytest.raises(InputError, match="'certain'"):
        read_grades(root, **GLAUCOMA)


def test_any_grade_names_round_trip(write_files, read_grades):
    rng = random.Random(0)
    pool = ["mild", "none", "0", "7", "yes", "no", "R1", "très net", "A b", "n/a", "1. x", "+"]
    for _ in range(25):
        grades = rng.sample(pool, rng.randint(2, 8))
        labels = rng.choices(range(len(grades)), k=3)
        root = write_table(write_files, "x", "|".join(grades[i].upper() for i in labels))
        actual = read_grades(root, target="x", grades=grades, refer_from=grades[1])
        assert list(actual.values()) == labels


@pytest.mark.parametrize(
    ("header", "values", "options", "message"),
    [
        ("glaucoma", "none|maybe|none", GLAUCOMA, r"row 3 \(b.jpg\): 'maybe' is not a grade"),
        ("glaucoma", "1|2|3", GLAUCOMA, "'3' is not a grade on the glaucoma scale"),
        ("DR", "0|1|0", {"target": "glaucoma"}, "no glaucoma column.*--grade-column"),
        ("x", "0|1|0", {"grades": "a,b"}, "Name it with --target"),
        ("x", "0|1|0", {"target": "x", "grades": "a,A"}, "distinct names"),
        ("x", "0|1|0", {"target": "x", "grades": "a,b,c"}, "--refer-from.*b or c"),
        ("x", "0|1|0", GLAUCOMA | {"refer_from": "none"}, "Suspect or definite, not 'none'"),
        ("x", "0|1|0", {"target": "<b>"}, "letters, digits"),
        ("grade,site", "0,A|1,A|2,B", {"by": "city"}, "--by 'city'.*source, eye, site"),
    ],
)
def test_invalid_input(write_files, read_grades, header, values, options, message):
    with pytest.raises(InputError, match=message):
        read_grades(write_table(write_files, header, values), **options)


def test_options_bound_to_a_model():
    target = DataOptions(**GLAUCOMA).build_target()
    for other in target, TARGETS["icdr"], define_target("icdr", refer_from="3"):
        assert DataOptions().bind_target(other).build_target() == other
    renamed = DataOptions(target="glaucoma", grades="a,b,c", refer_from="c").bind_target(target)
    assert renamed.build_target().referable_from == 1
    with pytest.raises(InputError, match="the model grades glaucoma"):
        DataOptions(target="dme").bind_target(target)


def test_the_catalog_stores_the_target_and_extra_columns(write_files, ingest, tmp_path):
    root = write_table(write_files, "glaucoma,Site,status", "none,A,x|suspect,,y|none,B,z")
    write_files("d", {"cameras.csv": "image,camera\na,Canon\nb,Topcon"})
    catalog = Catalog.load(ingest(root, by=["CAMERA"], **GLAUCOMA).save(UPath(tmp_path)))
    assert catalog.target.grades == ("none", "Suspect", "definite")
    assert catalog.by == ["camera"]
    assert catalog.images[catalog.extra_columns].to_dict("list") == {
        "camera": ["Canon", "Topcon", ""],
        "Site": ["A", "", "B"],
        "table:status": ["x", "y", "z"],
    }
    assert catalog.digest != ingest(root, **GLAUCOMA | {"refer_from": "definite"}).digest
    assert "a.jpg" not in str(catalog.summarize_for_sharing())


def test_an_example_row_is_described(write_files):
    root = write_files("d", "7_left.jpg", {"t.csv": "Image,Level\n7_left,2"})
    example = discover_images([root], DataOptions()).sources[0]["example"]
    assert "(image from 'Image', grade from 'Level')" in example
    assert "7_left.jpg is patient 7, left eye, and '2' is icdr grade 2 (Moderate)" in example
