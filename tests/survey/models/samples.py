"""Training data for the model tests, synthetic or from public survey files, and shared helpers."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nrsim.base.arrays import expit
from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import CovariateColumn, Covariates
from nrsim.survey.models.training import TrainingData

STREAM = RandomStream((0,))
REAL_COVARIATES = {
    "CE": ["REGION", "CUTENURE", "EDUCA", "ROOMSQ", "FAM_SIZE", "AGE", "FINCBTAX", "SALARYX"],
    "apipop": ["stype", "awards", "api99", "meals", "enroll", "acs.k3", "avg.ed"],
}


def make_training_data(frame, target, weights=1, replicate_factors=1, cluster_ids=None):
    """Return `TrainingData` whose covariates are the columns of `frame`."""
    columns, values = [], []
    for name, column in frame.items():
        if pd.api.types.is_numeric_dtype(column):
            columns.append(CovariateColumn(name))
            values.append(column.to_numpy(float, na_value=np.nan))
        else:
            codes, labels = pd.factorize(column.astype(object).fillna("(missing)"), sort=True)
            columns.append(CovariateColumn(name, tuple(map(str, labels))))
            values.append(codes.astype(float))
    rows = np.arange(len(frame))
    cluster_ids = rows if cluster_ids is None else cluster_ids
    covariates = Covariates(np.column_stack(values), tuple(columns), cluster_ids, rows)
    target = np.asarray(target, float)
    is_binary = bool(np.isin(target, [0, 1]).all())
    factors = np.ones(len(frame)) * replicate_factors
    return TrainingData(covariates, target, np.asarray(weights) * factors, is_binary, factors)


def make_synthetic_sample(seed, size=600, *, is_binary=True, is_weighted=True, missing_rate=0.1):
    """Return a frame of mixed covariates, a target that depends on them, and weights."""
    rng = np.random.default_rng(seed)
    group = rng.choice(6, size, p=rng.dirichlet([3] * 6))
    band = rng.integers(0, 5, size)
    frame = pd.DataFrame(
        {
            "group": np.array(list("abcdef"))[group],
            "band": np.where(rng.random(size) < missing_rate, np.nan, band),
            "amount": np.where(rng.random(size) < missing_rate, np.nan, rng.lognormal(size=size)),
            "debt": rng.normal(size=size).clip(0).round(1),
            "owner": rng.integers(0, 2, size),
        }
    )
    effects = rng.normal(size=(4, 6))
    signal = (
        effects[0, group]
        + effects[1, frame["band"].fillna(5).astype(int)]
        + effects[2, 0] * np.log(frame["amount"].fillna(rng.lognormal()))
        + effects[3, 0] * frame["debt"] * frame["owner"]
    ).to_numpy()
    target = rng.random(size) < expit(signal) if is_binary else 1e3 + rng.normal(signal, 2)
    return frame, target, rng.lognormal(band / 4, 0.4) if is_weighted else np.ones(size)


def load_real_sample(shared_directory, name, *, is_binary, size=2500):
    """Return the covariates, target and weights of `size` rows of the data set `name`."""
    data = pd.read_parquet(shared_directory / "data" / f"{name}.parquet")
    data = data.sample(size, random_state=0)
    outcome, weights = (data["TOTEXPCQ"], data["FINLWT21"]) if name == "CE" else (data["growth"], 1)
    target = outcome > outcome.median() if is_binary else outcome
    frame = data[REAL_COVARIATES[name]].reset_index(drop=True)
    return frame, target.to_numpy(float), np.asarray(weights)


def predict_in_sample(model, training):
    """Return the `Prediction` of `model` for its own `training` cases."""
    return model.predict(training, training.covariates, STREAM)


def count_splits(model, training):
    """Return the number of leaves of the tree `model`, minus 1."""
    return len(predict_in_sample(model, training).classes.neighbor_distances)


def list_class_members(codes):
    """Return the rows of each class, in an order that does not depend on the class codes."""
    return sorted(np.flatnonzero(codes == code).tolist() for code in np.unique(codes))


def evaluate_rule(rule, frame):
    """Return whether each row of `frame` satisfies a leaf's `rule`, as evaluated by pandas."""
    rule = re.sub(r"\{(.*?)\}", lambda match: repr(match[1].split(", ")), rule)
    rule = re.sub(r"(\w+) is missing", r"\1 != \1", rule)
    return frame.eval(re.sub(r"(\w+) is not missing", r"\1 == \1", rule)).to_numpy()


def run_r_script(script, frame, directory):
    """Run `script` with `frame` in the R variable `d`, and return the numbers that it prints."""
    if not (rscript := shutil.which("Rscript")):
        pytest.skip("Rscript is not on the PATH")
    path = Path(directory, "d.csv")
    frame.to_csv(path, index=False)
    code = f"d <- read.csv('{path}', stringsAsFactors = TRUE); options(digits = 17); {script}"
    return np.array(subprocess.check_output([rscript, "-e", code], text=True).split(), float)


def encode_contract_covariates(covariates):
    """One-hot encode the covariates of `build_contract_dataset`, omitting the constant one."""
    region, age, owner, _ = covariates.values.T
    return np.column_stack([*(region == code for code in range(4)), age, owner]).astype(float)


def impute_contract_covariates(covariates, training):
    """Encode like `encode_contract_covariates`, with mean imputation and a missing indicator."""
    matrix = encode_contract_covariates(covariates)
    is_missing = np.isnan(matrix[:, 4])
    matrix[is_missing, 4] = np.nanmean(training.covariates.values[:, 1])
    return np.column_stack([matrix, is_missing])
