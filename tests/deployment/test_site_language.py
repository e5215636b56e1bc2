"""A site whose texts the run's model cannot read."""

import pytest

from fedsyn import InputError
from tests.deployment.local_sites import LIMIT, SHORT, site_status
from tests.models.test_coverage import with_thai


def test_it_stays_out_for_free_and_tells_no_figure(deploy, nodes, classifier_folder, tmp_path):
    del nodes[1:]
    nodes[0] |= LIMIT | {"data": str(with_thai(tmp_path / "thai.csv", 1))}
    model = f"clients.models={classifier_folder('bert')}"
    with pytest.raises(InputError, match=r"cannot read its texts.*multilingual") as refusal:
        deploy(*SHORT, "clients.count=1", "privacy.epsilon=1", model)
    assert "%" not in str(refusal.value) and "letters" not in str(refusal.value)
    assert site_status(nodes[0])["runs"] == []
