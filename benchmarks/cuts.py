"""Cuts one agent off from RabbitMQ, as a load balancer does when it fails over."""


def from_rabbitmq(stack, agent="agent"):
    pid = stack.processes[agent].pid
    listed = stack.run("nsenter", f"--target={pid}", "--net", "ss", "-Htnp", "dport = 5672")
    ends = [line.split()[3] for line in listed.splitlines() if f"pid={pid}," in line]
    assert ends, f"{agent} has no connection to RabbitMQ"
    for end in ends:  # at RabbitMQ's side, which is in the stack's own namespace
        stack.run("ss", "--kill", "--tcp", f"sport = 5672 and dst {end}")
