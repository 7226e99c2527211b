"""The three tasks. The encoder says how a batch becomes features, so they differ only in what they accept."""

from slp_lightning.tasks.base import MultiLabelTask


class TextTask(MultiLabelTask):
    """Multi-label classification of texts."""

    kind = "text"


class ImageTask(MultiLabelTask):
    """Multi-label classification of images."""

    kind = "image"


class TableTask(MultiLabelTask):
    """Multi-label classification of dense or sparse feature vectors."""

    kind = "table"
