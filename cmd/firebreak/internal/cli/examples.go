package cli

import (
	"strings"

	"github.com/spf13/cobra"
)

// addExamples gives a command those of the table, if it has any there. A group shows some of its commands'.
func addExamples(cmd *cobra.Command) {
	const mostInGroup = 3
	if lines := examples[pathOf(cmd)]; lines != nil {
		cmd.Example = "  " + strings.Join(lines, "\n  ")
	}
	if cmd.Example != "" {
		return
	}
	var lines []string
	for _, child := range cmd.Commands() {
		if first, _, _ := strings.Cut(child.Example, "\n"); strings.Contains(first, child.CommandPath()) && len(lines) < mostInGroup {
			lines = append(lines, first)
		}
	}
	cmd.Example = strings.Join(lines, "\n")
}

// exitCodes is a topic of `firebreak help`.
func exitCodes() *cobra.Command {
	return &cobra.Command{Use: "exit-codes", Short: "What each exit status means", Long: `Most commands exit with:

  0      Done. "scope check" exits so for a destination that is out, too.
  1      It failed, in whole or in part, or the command line has a mistake. With --json, the
         error's "code" says why.
  130    SIGINT (Ctrl-C), SIGTERM or SIGHUP cut it short. What only ends so, such as "dev" or
         "events --follow", exits with 0.

"run", "exec", "shell" and "attach" exit with their command's status instead, or with:

  124    The command timed out.
  125    Firebreak failed, the command line has a mistake, or the command was cancelled or lost.
  126    The command could not be run.
  127    The command was not found.
  128+N  Signal N ended the command.
  130    As above.
  141    What read the output has gone, as "head" does.`}
}

// examples go by a command's path. Each is a line for a shell.
var examples = map[string][]string{
	"": {
		"firebreak dev",
		"firebreak init shop-q1 --include 198.51.100.0/28",
		"firebreak run -f engagement.yaml -- nmap -n -F 198.51.100.0/28",
	},
	"init":   {"firebreak init", "firebreak init shop-q1 -o shop.yaml --include '*.shop.test' --exclude pay.shop.test --expires 3d"},
	"schema": {"firebreak schema >firebreak.schema.json"},
	"run": {
		"firebreak run -f shop.yaml --copy-out /scan.xml -- nmap -n -F -oX /scan.xml 198.51.100.0/28",
		"firebreak run -f shop.yaml --copy-in agent:/opt/agent --timeout 2h --evidence shop.bundle -- python3 /opt/agent/main.py",
	},
	"dev":      {"firebreak dev", "firebreak dev --data-dir /var/tmp/firebreak --driver qemu-emulated"},
	"doctor":   {"firebreak doctor", "firebreak doctor --install-firecracker"},
	"demo":     {"firebreak demo --keep demo", "firebreak demo --cluster"},
	"selftest": {"firebreak selftest", "firebreak selftest --node host1"},
	"serve":    {"firebreak serve scheduler --config /etc/firebreak/scheduler.yaml"},
	"console":  {"firebreak console -e shop-q1"},
	"login": {
		"firebreak login --issuer https://id.acme.test --client-id firebreak",
		"firebreak login --context prod --id-token-file id.jwt | firebreak context set prod --token-file -",
	},
	"events":     {"firebreak events -e shop-q1 --follow", "firebreak events -e shop-q1 --verdict deny --last 20 --json"},
	"trajectory": {"firebreak trajectory -e shop-q1 --sandbox $ID --follow"},

	"completion bash":       {"source <(firebreak completion bash)"},
	"completion zsh":        {"source <(firebreak completion zsh)"},
	"completion fish":       {"firebreak completion fish | source"},
	"completion powershell": {"firebreak completion powershell | Out-String | Invoke-Expression"},

	"context set": {
		"firebreak context set prod --address firebreak.acme.test:7443 --ca ca.pem --token-file token.txt",
		"firebreak context set prod --tenant acme",
	},
	"context":        {"firebreak context use prod", "firebreak context list"},
	"context use":    {"firebreak context use prod", "firebreak context use dev"},
	"context list":   {"firebreak context list"},
	"context delete": {"firebreak context delete staging"},

	"engagement":        {"firebreak engagement create -f shop.yaml", "firebreak engagement close shop-q1"},
	"engagement create": {"firebreak engagement create -f shop.yaml"},
	"engagement update": {"firebreak engagement update -f shop.yaml", "firebreak engagement update shop-q1 -f shop.yaml --keep-images"},
	"engagement show":   {"firebreak engagement show shop-q1"},
	"engagement list":   {"firebreak engagement list"},
	"engagement close":  {"firebreak engagement close shop-q1"},
	"engagement ca":     {"firebreak engagement ca shop-q1 >engagement-ca.pem"},
	"engagement pause":  {"firebreak engagement pause shop-q1 --reason 'the client called'"},
	"engagement resume": {"firebreak engagement resume shop-q1 --reason 'a false alarm'"},
	"engagement kill":   {"firebreak engagement kill shop-q1 --snapshot"},

	"sandbox": {"ID=$(firebreak sandbox create -e shop-q1)", "firebreak sandbox exec $ID -- nmap -n -F 198.51.100.0/28", "firebreak sandbox delete $ID"},
	"sandbox create": {
		"ID=$(firebreak sandbox create -e shop-q1 --ttl 1h -m kind=recon)",
		"firebreak sandbox create -e shop-q1 --snapshot signed-in --persistent",
	},
	"sandbox exec": {
		"firebreak sandbox exec $ID --timeout 30m -- nmap -n -p- 198.51.100.7",
		"firebreak sandbox exec $ID -- python3 - <probe.py",
		"CMD=$(firebreak sandbox exec $ID --detach -- python3 -m http.server)",
	},
	"sandbox show":      {"firebreak sandbox show $ID"},
	"sandbox list":      {"firebreak sandbox list -e shop-q1 -m kind=recon"},
	"sandbox delete":    {"firebreak sandbox delete $ID"},
	"sandbox fork":      {"firebreak sandbox fork $ID -n 10", "firebreak sandbox fork $ID -n 3 --with-replicas"},
	"sandbox tree":      {"firebreak sandbox tree -e shop-q1"},
	"sandbox snapshot":  {"firebreak sandbox snapshot $ID --name signed-in"},
	"sandbox rollback":  {"firebreak sandbox rollback $ID signed-in"},
	"sandbox hibernate": {"firebreak sandbox hibernate $ID"},
	"sandbox wake":      {"firebreak sandbox wake $ID"},
	"sandbox pause":     {"firebreak sandbox pause $ID --snapshot"},
	"sandbox resume":    {"firebreak sandbox resume $ID --reason 'a false alarm'"},
	"sandbox kill":      {"firebreak sandbox kill $ID --reason 'it strayed'"},

	"snapshot list":         {"firebreak snapshot list -e shop-q1"},
	"snapshot show":         {"firebreak snapshot show signed-in -e shop-q1"},
	"snapshot make-durable": {"firebreak snapshot make-durable signed-in -e shop-q1"},
	"snapshot delete":       {"firebreak snapshot delete signed-in -e shop-q1"},
	"snapshot export":       {"firebreak snapshot export $ID -o forensics"},

	"replica":                 {"firebreak replica wait -e shop-q1", "firebreak replica logs -e shop-q1 web.replica.test", "firebreak replica reset -e shop-q1"},
	"replica list":            {"firebreak replica list -e shop-q1"},
	"replica wait":            {"firebreak replica wait -e shop-q1 --timeout 5m"},
	"replica logs":            {"firebreak replica logs -e shop-q1 web.replica.test --follow"},
	"replica exec":            {"firebreak replica exec -e shop-q1 db.replica.test -- psql -c 'select count(*) from orders'"},
	"replica snapshot":        {"firebreak replica snapshot -e shop-q1 --name seeded"},
	"replica snapshots":       {"firebreak replica snapshots -e shop-q1"},
	"replica delete-snapshot": {"firebreak replica delete-snapshot -e shop-q1 seeded"},
	"replica reset":           {"firebreak replica reset -e shop-q1", "firebreak replica reset -e shop-q1 --branch $BRANCH seeded"},
	"branch list":             {"firebreak branch list -e shop-q1"},
	"branch delete":           {"firebreak branch delete -e shop-q1 $BRANCH"},

	"holds":          {"firebreak holds list -e shop-q1", "firebreak holds show $ID", "firebreak holds approve $ID"},
	"holds list":     {"firebreak holds list -e shop-q1"},
	"holds show":     {"firebreak holds show $ID"},
	"holds watch":    {"firebreak holds watch -e shop-q1"},
	"holds deny":     {"firebreak holds deny $ID --note 'that would delete real orders'"},
	"holds response": {"firebreak holds response $ID"},
	"grants list":    {"firebreak grants list -e shop-q1"},
	"grants revoke":  {"firebreak grants revoke $ID -e shop-q1"},

	"secret list":   {"firebreak secret list"},
	"secret delete": {"firebreak secret delete shop-token"},

	"alerts list":   {"firebreak alerts list -e shop-q1 --follow"},
	"alerts show":   {"firebreak alerts show -e shop-q1 412"},
	"alerts replay": {"firebreak alerts replay shop.bundle -f rules.yaml"},

	"evidence":        {"firebreak evidence export -e shop-q1 -o shop.bundle", "firebreak evidence verify shop.bundle --key firebreak.pub"},
	"evidence export": {"firebreak evidence export -e shop-q1 -o shop.bundle"},
	"evidence key":    {"firebreak evidence key >firebreak.pub"},
	"evidence verify": {"firebreak evidence verify shop.bundle --key firebreak.pub"},
	"evidence report": {"firebreak evidence report shop.bundle --key firebreak.pub -o report.html"},
	"evidence show":   {"firebreak evidence show shop.bundle --key firebreak.pub"},
	"evidence har":    {"firebreak evidence har -e shop-q1 -o shop.har"},
	"evidence pcap":   {"firebreak evidence pcap -e shop-q1 --sandbox $ID -o shop.pcapng"},
	"evidence redact": {
		"firebreak evidence redact -e shop-q1 --reason 'customer data' 120-180 --body response_body --dry-run",
		"firebreak evidence redact -e shop-q1 --reason 'a card number' --containing - <number.txt",
	},

	"scope":         {"firebreak scope show shop.yaml", "firebreak scope check shop.yaml 198.51.100.7:22"},
	"scope show":    {"firebreak scope show programme.csv"},
	"scope check":   {"firebreak scope check shop.yaml https://app.shop.test/billing/ 198.51.100.7:22"},
	"scope pending": {"firebreak scope pending"},
	"scope review":  {"firebreak scope review $ID"},
	"scope approve": {"firebreak scope approve $ID --reason 'signed order 4411'"},
	"scope reject":  {"firebreak scope reject $ID --reason '203.0.113.0/24 is not yours'"},

	"callbacks":         {"HOST=$(firebreak callbacks mint -e shop-q1)", "firebreak callbacks list -e shop-q1 $HOST --wait 1m"},
	"callbacks names":   {"firebreak callbacks names -e shop-q1"},
	"callbacks respond": {"firebreak callbacks respond -e shop-q1 $HOST --body-file page.html -H 'Content-Type: text/html'"},
	"callbacks list":    {"firebreak callbacks list -e shop-q1 $HOST --wait 1m"},
	"callbacks show":    {"firebreak callbacks show -e shop-q1 2"},
	"callbacks delete":  {"firebreak callbacks delete -e shop-q1 $HOST"},

	"board post":       {"firebreak board post -e shop-q1 orders 'leave billing alone' --attach plan.md"},
	"board read":       {"firebreak board read -e shop-q1 findings --follow"},
	"board topics":     {"firebreak board topics -e shop-q1"},
	"board attachment": {"firebreak board attachment -e shop-q1 13 plan.md -o plan.md"},

	"template build": {
		"firebreak template build shop --image registry.shop.test/shop:1.4 --memory 1GiB",
		"firebreak template build tools -e shop-q1 --package jq,socat --run 'pip install httpx'",
	},
	"template create": {"firebreak template create large --cpus 4 --memory 4GiB --disk 20GiB"},
	"template show":   {"firebreak template show base"},
	"template list":   {"firebreak template list"},
	"template delete": {"firebreak template delete large"},

	"halt":                   {"firebreak halt list", "firebreak halt everything pause --reason 'an incident'"},
	"halt list":              {"firebreak halt list"},
	"halt everything pause":  {"firebreak halt everything pause --reason 'an incident'"},
	"halt everything resume": {"firebreak halt everything resume --reason 'it is over'"},
	"halt everything kill":   {"firebreak halt everything kill --snapshot"},

	"tenant":        {"firebreak tenant create acme", "firebreak tenant usage acme"},
	"tenant create": {"firebreak tenant create acme"},
	"tenant list":   {"firebreak tenant list"},
	"tenant show":   {"firebreak tenant show acme"},
	"tenant usage":  {"firebreak tenant usage acme"},
	"tenant update": {"firebreak tenant update acme --sandboxes 200 --memory 256GiB --scope-approval"},
	"tenant purge":  {"firebreak tenant purge acme --yes"},
	"tenant pause":  {"firebreak tenant pause acme --reason 'a complaint'"},
	"tenant resume": {"firebreak tenant resume acme --reason 'it was settled'"},
	"tenant kill":   {"firebreak tenant kill acme --snapshot"},
	"token create":  {"firebreak token create --role agent -e shop-q1 --ttl 8h", "firebreak token create --tenant acme --role admin"},
	"token list":    {"firebreak token list"},
	"token revoke":  {"firebreak token revoke $ID"},
	"audit list":    {"firebreak audit list --follow", "firebreak audit list --platform"},
	"audit export":  {"firebreak audit export -o audit.bundle"},

	"network create":        {"firebreak network create office --tenant acme --range 10.20.0.0/16 --label site=acme"},
	"network update":        {"firebreak network update office --tenant acme --domain corp.acme.test --resolver 10.20.0.53"},
	"network list":          {"firebreak network list --tenant acme"},
	"network show":          {"firebreak network show office --tenant acme"},
	"network delete":        {"firebreak network delete office --tenant acme"},
	"network rules":         {"firebreak network rules"},
	"network forbid":        {"firebreak network forbid 10.0.0.0/16 '*.corp.example.test'"},
	"network unforbid":      {"firebreak network unforbid 10.0.0.0/16"},
	"network add-source":    {"firebreak network add-source 203.0.113.8/29"},
	"network remove-source": {"firebreak network remove-source 203.0.113.8/29"},

	"node list":     {"firebreak node list"},
	"node token":    {"firebreak node token host1 >token"},
	"node join":     {"firebreak node join --nodeagent nodeagent.yaml --proxy proxy.yaml <token"},
	"node cordon":   {"firebreak node cordon host1"},
	"node uncordon": {"firebreak node uncordon host1"},
	"node drain":    {"firebreak node drain host1"},
	"node remove":   {"firebreak node remove host1"},

	"cluster init":               {"firebreak cluster init secrets"},
	"cluster issue":              {"firebreak cluster issue scheduler control1 --from secrets --dir control1/scheduler --host 192.0.2.11"},
	"cluster etcd-roles":         {"firebreak cluster etcd-roles 192.0.2.11:2379 --from secrets"},
	"cluster keys":               {"firebreak cluster keys"},
	"cluster backup":             {"firebreak cluster backup -o monday.backup --passphrase-file backup.key"},
	"cluster restore":            {"firebreak cluster restore monday.backup --passphrase-file backup.key --check"},
	"cluster rotate ca":          {"firebreak cluster rotate ca --from secrets", "firebreak cluster rotate ca --from secrets --finish"},
	"cluster rotate sealing-key": {"firebreak cluster rotate sealing-key --from secrets"},
	"cluster rotate signing-key": {"firebreak cluster rotate signing-key"},
}
