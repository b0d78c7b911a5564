"""iptables, ip6tables, ebtables and ipset in memory, as far as Neutron and the agent use them."""

import copy
import re

from scanner.netlink.netfilter import Notice

BUILT_IN = {
    "filter": ("INPUT", "FORWARD", "OUTPUT"),
    "raw": ("PREROUTING", "OUTPUT"),
    "nat": ("PREROUTING", "OUTPUT", "POSTROUTING"),
    "mangle": ("PREROUTING", "POSTROUTING"),
}
PROGRAMS = "iptables", "ip6tables", "ebtables"


def empty_tables():
    return {table: {chain: [] for chain in chains} for table, chains in BUILT_IN.items()}


class Netfilter:
    def __init__(self):
        self.tables = {program: empty_tables() for program in PROGRAMS}
        self.sets = {}
        self.is_nft = True
        self.unprintable = set()  # iptables' tables that hold a rule of nft's own
        self.refused = set()  # words that no rule may have, as if the kernel lacked their match
        self.notices = {}
        self.commands = []  # that the agent has run
        self.writes = 0  # of those

    def read(self):
        """As `Notices` does."""
        notices, self.notices = self.notices, {}
        return notices, False

    def change(self, program, table, *commands, by="iptables (pid 7)"):
        """Run `commands` as one transaction."""
        chains = {chain: list(rules) for chain, rules in self.tables[program][table].items()}
        for command in commands:
            _run(chains, command)
        self.load(program, table, chains, by)

    def load(self, program, table, chains, by="iptables-restor (pid 8)"):
        if self.refused and any(words in str(chains) for words in self.refused):
            raise RuntimeError("Extension is not supported, missing kernel module?")
        old, self.tables[program][table] = self.tables[program][table], chains
        for chain in old.keys() | chains.keys():
            if self.is_nft and old.get(chain) != chains.get(chain):
                self.notices[Notice(program, table, chain)] = by

    def snapshot(self):
        return copy.deepcopy(self.tables)

    def reload(self, snapshot, programs=PROGRAMS):
        for program in programs:
            for table, chains in copy.deepcopy(snapshot[program]).items():
                self.load(program, table, chains)

    def flush(self, what):
        if what == "ipsets":
            self.sets.clear()
        else:
            self.reload({what: empty_tables()}, [what])

    def rules(self, program="iptables", tables=BUILT_IN):
        found = self.tables[program]
        return [f"-A {c} {rule}" for t in tables for c in found[t] for rule in found[t][c]]

    def saved(self, program, table):
        if program == "iptables" and table in self.unprintable:
            return [f"# Table `{table}' is incompatible, use 'nft' tool."]
        chains = (f":{chain} - [0:0]" for chain in self.tables[program][table])
        return [f"*{table}", *chains, *self.rules(program, [table]), "COMMIT"]

    def apply(self, manager):
        """Neutron's `_apply`, without its slow diff. It returns only some of its commands."""
        commands = []
        for program, tables in (("iptables", manager.ipv4), ("ip6tables", manager.ipv6)):
            for name, table in tables.items() if program == "iptables" or manager.use_ipv6 else ():
                if program == "iptables" and name in self.unprintable:
                    continue
                lines, chains = manager._modify_rules(self.saved(program, name), table, name), {}
                for line in lines:
                    if line.startswith((":", "-A")):
                        line = re.sub(r"(?<=--mac-source )\S+", lambda mac: mac[0].lower(), line)
                        chain, _, rule = line.removeprefix("-A ").removeprefix(":").partition(" ")
                        chains.setdefault(chain, []).extend([rule] * line.startswith("-A"))
                old = self.tables[program][name]
                commands += [f":{chain} - [0:0]" for chain in chains.keys() - old.keys()]
                commands += ["-I FORWARD 1"] * (chains.get("FORWARD") != old.get("FORWARD"))
                self.load(program, name, chains)
        return commands

    def execute(self, command, text):
        self.commands.append(command)
        name, *words = command
        program = name.partition("-")[0]
        if program == "ipset":
            return self._ipset(words, text)
        if words == ["-V"]:
            return f"{program} 1.8.9 ({'nf_tables' if self.is_nft else 'legacy'})"
        if name.endswith("-save"):
            return "".join(f"{line}\n" for t in BUILT_IN for line in self.saved(program, t))
        if "-L" in words:
            chains = self.tables["ebtables"]["nat"].items()
            head = "Bridge chain: {}, entries: 1, policy: RETURN"
            return "\n".join(line for c, rules in chains for line in (head.format(c), *rules))
        if not name.endswith("-restore"):
            text = f"*nat\n{' '.join(words[3:])}"
        return "".join(self._restore(program, *part.splitlines()) for part in text.split("*")[1:])

    def _restore(self, program, table, *lines):
        lines = [line for line in lines if line != "COMMIT"]
        if lines[0].startswith("-S"):
            found, chains = self.tables[program][table], [line[3:] for line in lines]
            if not found.keys() >= set(chains):
                raise RuntimeError("No chain/target/match by that name")
            listed = (f"-N {c}\n" + "".join(f"-A {c} {r}\n" for r in found[c]) for c in chains)
            return "".join(listed)
        for line in lines:
            if "--match-set" in line and line.split("--match-set ")[1].split()[0] not in self.sets:
                raise RuntimeError("Set doesn't exist")
        self.writes += 1
        self.change(program, table, *lines, by="iptables-restor (pid 9)")
        return ""

    def _ipset(self, words, text=None):
        verb, *names = (word for word in words if not word.startswith("-"))
        sets = self.sets
        if verb == "restore":
            return "".join(self._ipset(line.split()) for line in text.splitlines())
        if verb in ("add", "save") and not sets.keys() >= set(names[:1]):
            raise RuntimeError("The set with the given name does not exist")
        if verb == "save":
            lines = (
                f"create {n}\n" + "".join(f"add {n} {m}\n" for m in sorted(sets[n]))
                for n in names or sets
            )
            return "".join(lines)
        self.writes += 1
        if verb == "create":
            sets.setdefault(names[0], set())
        elif verb in ("add", "del"):
            change = set.add if verb == "add" else set.discard
            change(sets.get(names[0], set()), names[1].removesuffix("/32"))
        elif verb == "swap":
            sets[names[0]], sets[names[1]] = sets[names[1]], sets[names[0]]
        elif verb == "destroy":
            sets.pop(names[0], None)
        return ""


def _run(chains, command):
    if command.startswith(":"):
        chains[command[1:].split()[0]] = []
        return
    verb, chain, *words = command.split(" ")
    if (verb == "-N") == (chain in chains):
        raise RuntimeError(
            f"Stderr: {command}: the chain {'exists' if verb == '-N' else 'is gone'}"
        )
    place = int(words.pop(0)) - 1 if verb in ("-I", "-R") and words[0].isdigit() else 0
    rule = " ".join(words)
    if verb in ("-N", "-F"):
        chains[chain] = []
    elif verb == "-X":
        assert not any(chain in rule.split() for rules in chains.values() for rule in rules)
        del chains[chain]
    elif verb == "-D":
        chains[chain].remove(rule)
    elif verb == "-R":
        chains[chain][place] = rule
    else:
        assert place <= len(chains[chain])
        chains[chain].insert(place if verb == "-I" else len(chains[chain]), rule)
