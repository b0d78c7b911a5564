"""One of Nova's servers. Each operation returns once Nova calls it done."""

from tests.cloud.standins import IMAGE
from tests.neutron.stack import sql


class Server:
    def __init__(self, cloud):
        self.cloud, self.id = cloud, None

    def create(self):
        fields = {"name": "vm", "imageRef": IMAGE, "flavorRef": "small"}
        body = {"server": {**fields, "networks": [{"uuid": self.cloud.network}]}}
        self.id = self.cloud.compute("POST", "servers", body)["server"]["id"]
        self.cloud.until(lambda: self.state() not in (None, "building"), every=0.02)

    def rebuild(self):
        self.act("rebuild", {"imageRef": IMAGE})

    def hard_reboot(self):
        self.act("reboot", {"type": "HARD"})

    def stop(self):
        self.act("os-stop")

    def start(self):
        self.act("os-start")

    def attach(self):
        body = {"interfaceAttachment": {"net_id": self.cloud.network}}
        self.cloud.compute("POST", f"servers/{self.id}/os-interface", body)

    def detach(self):
        port = max(self.ports())
        self.cloud.compute("DELETE", f"servers/{self.id}/os-interface/{port}")
        self.cloud.until(lambda: port not in self.ports())

    def delete(self):
        self.cloud.compute("DELETE", f"servers/{self.id}")
        self.cloud.until(lambda: self.state() == "deleted")

    def act(self, action, body=None):
        # The API has recorded the task by the time that it answers.
        self.cloud.compute("POST", f"servers/{self.id}/action", {action: body})
        self.cloud.until(self.state, every=0.02)

    def state(self):
        """Return Nova's state, or None during a task. Asking the API would slow Nova down."""
        query = "SELECT vm_state FROM nova.instances WHERE uuid = %s AND task_state IS NULL"
        return next((state for (state,) in sql(query, self.id)), None)

    def ports(self):
        """Return each port's status by its id."""
        return dict(sql("SELECT id, status FROM neutron.ports WHERE device_id = %s", self.id))
