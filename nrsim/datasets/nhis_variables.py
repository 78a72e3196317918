"""The NHIS variables behind each population column, their recodes, and the 2012 file layout."""

from collections.abc import Collection
from typing import NamedTuple

# The stems of the public-use file names.
PERSON_FILE = "personsx"
SAMPLE_ADULT_FILE = "samadult"
FAMILY_FILE = "familyxx"

# The variables that identify a record: household, family and person number.
KEY_VARIABLES = {
    PERSON_FILE: ("HHX", "FMX", "FPX"),
    SAMPLE_ADULT_FILE: ("HHX", "FMX", "FPX"),
    FAMILY_FILE: ("HHX", "FMX"),
}


class ColumnSource(NamedTuple):
    """The source of one population column. Blank, refused and unknown answers are recoded to 0.

    Attributes:
        file_stem: The public-use file that has the variable.
        variable: The NHIS variable name.
        codes: The codes that give a nonzero value.
        keep_codes: Whether those codes keep their values. Otherwise they become 1.
    """

    file_stem: str
    variable: str
    codes: Collection[int] = (1,)
    keep_codes: bool = False


_COLUMN_SOURCES_2012 = {
    "education": ColumnSource(PERSON_FILE, "EDUC1", range(22), keep_codes=True),
    "income": ColumnSource(FAMILY_FILE, "INCGRP3", range(1, 5), keep_codes=True),
    "occupation": ColumnSource(SAMPLE_ADULT_FILE, "OCCUPN2", range(1, 24), keep_codes=True),
    "kids": ColumnSource(FAMILY_FILE, "FM_KIDS", range(100), keep_codes=True),
    "age": ColumnSource(PERSON_FILE, "AGE_P", range(86), keep_codes=True),
    "race": ColumnSource(PERSON_FILE, "RACERPI2", range(1, 7), keep_codes=True),
    "alcohol": ColumnSource(SAMPLE_ADULT_FILE, "ALCSTAT", range(1, 10), keep_codes=True),
    "cancer": ColumnSource(SAMPLE_ADULT_FILE, "CANEV"),
    "esophagus_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND8"),
    "mouth_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND17"),
    "lung_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND14"),
    "throat_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND27"),
    "liver_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND13"),
    "kidney_cancer": ColumnSource(SAMPLE_ADULT_FILE, "CNKIND10"),
    "heart_condition": ColumnSource(SAMPLE_ADULT_FILE, "HRTEV"),
    "coronary_disease": ColumnSource(SAMPLE_ADULT_FILE, "CHDEV"),
    "heart_attack": ColumnSource(SAMPLE_ADULT_FILE, "MIEV"),
    "stroke": ColumnSource(SAMPLE_ADULT_FILE, "STREV"),
    "asthma": ColumnSource(SAMPLE_ADULT_FILE, "AASMEV"),
    "respiratory_allergy": ColumnSource(SAMPLE_ADULT_FILE, "RESPALYR"),
    "overweight": ColumnSource(SAMPLE_ADULT_FILE, "AOVRWTYR"),
    "copd": ColumnSource(SAMPLE_ADULT_FILE, "COPDEV"),
    "female": ColumnSource(PERSON_FILE, "SEX", (2,)),
    "family_type": ColumnSource(FAMILY_FILE, "FM_TYPE", range(1, 5), keep_codes=True),
    "family_work_limitation": ColumnSource(FAMILY_FILE, "FWKLIMYN"),
    "food_worry": ColumnSource(FAMILY_FILE, "FSRUNOUT", (1, 2)),
    "unable_to_work": ColumnSource(PERSON_FILE, "PLAWKNOW"),
    "any_limitation": ColumnSource(PERSON_FILE, "LA1AR"),
    "region": ColumnSource(PERSON_FILE, "REGION", range(1, 5), keep_codes=True),
}
COLUMN_SOURCES = {
    2012: _COLUMN_SOURCES_2012,
    2017: {
        **_COLUMN_SOURCES_2012,
        "income": ColumnSource(FAMILY_FILE, "INCGRP5", range(1, 5), keep_codes=True),
        # 2017 lacks these two items, so hay fever and a body mass index of 30 or more are proxies.
        "respiratory_allergy": ColumnSource(SAMPLE_ADULT_FILE, "AHAYFYR"),
        "overweight": ColumnSource(SAMPLE_ADULT_FILE, "BMI", range(3000, 9999)),
    },
}
POPULATION_COLUMNS = ("household", "household_size", *_COLUMN_SOURCES_2012)
SAMPLE_ADULT_COLUMNS = tuple(
    name for name, source in _COLUMN_SOURCES_2012.items() if source.file_stem == SAMPLE_ADULT_FILE
)

# From NCHS's SAS input programs for 2012: first and last column of each variable, counted from 1.
RECORD_LENGTHS_2012 = {PERSON_FILE: 805, SAMPLE_ADULT_FILE: 1086, FAMILY_FILE: 219}
FIELD_POSITIONS_2012 = {
    PERSON_FILE: {
        "HHX": (7, 12), "FMX": (16, 17), "FPX": (18, 19), "REGION": (32, 32), "SEX": (38, 38),
        "RACERPI2": (44, 45), "AGE_P": (66, 67), "ASTATFLG": (91, 91), "PLAWKNOW": (109, 109),
        "LA1AR": (115, 115), "EDUC1": (754, 755),
    },
    SAMPLE_ADULT_FILE: {
        "HHX": (7, 12), "FMX": (16, 17), "FPX": (18, 19), "OCCUPN2": (67, 68), "CHDEV": (84, 84),
        "MIEV": (87, 87), "HRTEV": (88, 88), "STREV": (90, 90), "COPDEV": (92, 92),
        "AASMEV": (97, 97), "RESPALYR": (121, 121), "AOVRWTYR": (141, 141), "CANEV": (148, 148),
        "CNKIND8": (156, 156), "CNKIND10": (158, 158), "CNKIND13": (161, 161),
        "CNKIND14": (162, 162), "CNKIND17": (165, 165), "CNKIND27": (175, 175),
        "ALCSTAT": (878, 879),
    },
    FAMILY_FILE: {
        "HHX": (7, 12), "FMX": (13, 14), "FM_SIZE": (39, 40), "FM_KIDS": (41, 42),
        "FM_TYPE": (45, 45), "FWKLIMYN": (64, 64), "FSRUNOUT": (86, 86), "INCGRP3": (200, 201),
    },
}  # fmt: skip
