"""The base class of the models that fit one decision tree."""

import numpy as np

from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.model import FoldCount, Model, Prediction
from nrsim.survey.models.training import TrainingData
from nrsim.survey.models.tree.structure import FittedTree
from nrsim.survey.partition import ClassPartition


class SingleTreeModel(Model):
    """A model that predicts the weighted mean of each leaf. A subclass implements `grow_tree`.

    The leaves are the prediction's classes, in increasing order of their means.
    """

    folds: FoldCount | None = None
    """The number of cross-fitting folds. By default 5 for an outcome, and 0 for response, where
    the leaves are the weighting classes."""

    predicts_class_means = True

    def grow_tree(self, training: TrainingData, stream: RandomStream) -> FittedTree:
        """Grow a tree on `training`, taking any randomness from `stream`."""
        raise NotImplementedError

    def to_outcome_model(self) -> Model:
        """Default to 5 folds: in-sample leaf means would bias the AIPW residual correction."""
        return self if self.folds is not None else self.from_table(self.model_dump() | {"folds": 5})

    def fit_predict(
        self, training: TrainingData, covariates: Covariates, stream: RandomStream
    ) -> Prediction:
        tree = self.grow_tree(training, stream)
        if covariates is training.covariates:
            leaves = tree.training_leaves
        else:
            leaves = tree.find_leaves(covariates.values)
        leaf_order = np.argsort(tree.leaf_means, kind="stable")

        def describe_classes() -> list[str]:
            category_labels = [column.categories for column in covariates.columns]
            rules = tree.format_rules(covariates.names, category_labels)
            return [rules[leaf] for leaf in leaf_order]

        classes = ClassPartition(
            np.argsort(leaf_order)[leaves], np.diff(tree.leaf_means[leaf_order]), describe_classes
        )
        return Prediction(tree.leaf_means[leaves], classes)
