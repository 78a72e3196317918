"""The paper's MAR scenario as a capable Python user would write it, without nrsim.

It uses scikit-learn's CART, which is much cheaper than a tree of permutation tests, and computes no
standard errors. Work that all replications share is done once.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

BOOSTING = {"n_estimators": 50, "max_depth": 3, "learning_rate": 0.1, "min_child_weight": 10}


@dataclass
class BaselineScript:
    population: pd.DataFrame  # household (numbered from 0), y, propensity, weight
    covariates: pd.DataFrame  # one-hot
    probabilities: np.ndarray  # by household

    def run_replication(self, seed: int) -> dict[str, float]:
        rng = np.random.default_rng(seed)
        households = rng.random(len(self.probabilities)) < self.probabilities
        sampled = households[self.population["household"]]
        sample, x = self.population[sampled], self.covariates[sampled]
        y, weight = sample["y"], sample["weight"]
        responded = rng.random(len(sample)) < sample["propensity"]

        def compute_mean(weights: pd.Series) -> float:
            return float(np.average(y[responded], weights=weights[responded]))

        def estimate_with_tree(x: pd.DataFrame) -> float:
            tree = DecisionTreeClassifier(min_samples_leaf=int(np.ceil(len(x) ** 0.55)))
            tree.fit(x, responded, sample_weight=weight)
            return compute_mean(weight / tree.predict_proba(x)[:, 1])

        def fit_boosting(x: pd.DataFrame, target: pd.Series, weights: pd.Series) -> XGBClassifier:
            model = XGBClassifier(**BOOSTING, n_jobs=1)
            return model.fit(x, target, sample_weight=weights / weights.mean())

        outcome_model = fit_boosting(x[responded], y[responded], weight[responded])
        with_prediction = x.assign(predicted=outcome_model.predict_proba(x)[:, 1])
        response_model = fit_boosting(with_prediction, responded, weight)
        return {
            "HT": float(np.average(y, weights=weight)),
            "baseweighted": compute_mean(weight),
            "rpms": estimate_with_tree(x),
            "xgb+rpms": estimate_with_tree(with_prediction),
            "xgb+xgb": compute_mean(weight / response_model.predict_proba(with_prediction)[:, 1]),
        }

    def run_replications(self, replications: int, cores: int = 1) -> pd.DataFrame:
        jobs = (delayed(self.run_replication)(seed) for seed in range(replications))
        return pd.DataFrame(Parallel(cores)(jobs))
