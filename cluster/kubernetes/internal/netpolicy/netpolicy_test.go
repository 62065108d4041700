package netpolicy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/yaml"
)

func templateOf(t *testing.T, spec string) *extensions.SandboxTemplate {
	template := &extensions.SandboxTemplate{}
	if err := yaml.UnmarshalStrict([]byte("{metadata: {namespace: team}, spec: {"+spec+"}}"), template); err != nil {
		t.Fatal(err)
	}
	return template
}

func TestEgress(t *testing.T) {
	const dns = `{to: [{namespaceSelector: {}}], ports: [{port: 53, protocol: UDP}, {port: 53}]}`
	for spec, want := range map[string]string{
		"": "&{open [] [] false}",
		"networkPolicyManagement: Unmanaged, networkPolicy: {}": "<nil>",
		"networkPolicy: {}":                                              "&{closed [] [] false}",
		"networkPolicy: {egress: [{}]}":                                  "&{allowlist [tcp://*:1-65535 udp://*:1-65535] [] false}",
		"networkPolicy: {egress: [" + dns + "]}":                         "&{allowlist [udp://*:9] [udp://*:9] false}",
		"networkPolicy: {egress: [" + dns + ", {ports: [{port: 443}]}]}": "&{allowlist [tcp://*:443] [] false}",
		`networkPolicy: {egress: [{to: [{ipBlock: {cidr: "2000::/3"}}], ports: [{port: 1, endPort: 9}]}]}`: "&{allowlist [tcp://[2000::/3]:1-9] [] false}",
	} {
		if policy, err := Read(templateOf(t, spec), "home"); fmt.Sprint(policy) != want || err != nil {
			t.Errorf("%s gives %v, %v", spec, policy, err)
		}
	}
}

func TestWhatIsRefusedAllowsNothing(t *testing.T) {
	for policy, want := range map[string]string{
		"egress: [{}, {to: [{podSelector: {}}]}]":                             "egress[1].to[0]",
		"egress: [{ports: [{port: web}]}]":                                    "egress[0].ports[0]",
		"egress: [{ports: [{protocol: SCTP}]}]":                               "egress[0].ports[0]",
		"egress: [{to: [{ipBlock: {cidr: 8.8.8.8}}]}]":                        "ipBlock",
		"egress: [" + strings.Repeat("{}, ", 65) + "]":                        "more than 128",
		"egress: [{}], ingress: [{}, {from: [{ipBlock: {cidr: 0.0.0.0/0}}]}]": "ingress[1].from[0]",
		"ingress: [{from: [{podSelector: {}}]}]":                              "ingress[0].from[0]",
	} {
		template := templateOf(t, "networkPolicy: {"+policy+"}")
		if egress, err := Read(template, "home"); err == nil || !strings.Contains(err.Error(), want) || egress.Mode != "closed" || Admits(template, "home", 80) {
			t.Errorf("%s gives %v, %v", policy, egress, err)
		}
	}
}

func TestIngress(t *testing.T) {
	const router = `{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: home}}, podSelector: {matchLabels: {app: sandbox-router}}}`
	for spec, want := range map[string]bool{
		"": true, "networkPolicy: {}": false, "networkPolicy: {ingress: [{}]}": true,
		"networkPolicy: {ingress: [{from: [" + router + "], ports: [{port: 8000, endPort: 9000}]}]}": true,
		"networkPolicy: {ingress: [{ports: [{port: 80}, {port: 8888, protocol: UDP}]}]}":             false,
	} {
		if Admits(templateOf(t, spec), "home", 8888) != want {
			t.Errorf("%s does not give %v", spec, want)
		}
	}
}

// Kubernetes allows what any rule does, and Kiln what some rule allows and none denies.
func TestRandomPoliciesAllowExactlyWhatKubernetesWould(t *testing.T) {
	const addresses, lastPort = 16, 4
	random := rand.New(rand.NewPCG(1, 2))
	address := func(n int) netip.Addr { return netip.AddrFrom4([4]byte{8, 8, 8, byte(n)}) }
	prefix := func() string {
		return netip.PrefixFrom(address(random.IntN(addresses)), 28+random.IntN(5)).Masked().String()
	}
	has := func(prefix string, a netip.Addr) bool { return netip.MustParsePrefix(prefix).Contains(a) }
	form := regexp.MustCompile(`^(\w+)://(.*):(\d+)(?:-(\d+))?$`)

	for range 200 {
		rules := make([]networking.NetworkPolicyEgressRule, 1+random.IntN(3))
		for i := range rules {
			for range random.IntN(8) / 2 {
				rules[i].To = append(rules[i].To, networking.NetworkPolicyPeer{IPBlock: &networking.IPBlock{CIDR: prefix(), Except: []string{prefix(), prefix()}[random.IntN(3):]}})
			}
			for range random.IntN(3) {
				low := 1 + random.Int32N(lastPort)
				protocol := []corev1.Protocol{"TCP", "UDP"}[random.IntN(2)]
				rules[i].Ports = append(rules[i].Ports, networking.NetworkPolicyPort{Protocol: &protocol, Port: new(intstr.FromInt32(low)), EndPort: new(low + random.Int32N(2))})
			}
		}
		policy, err := egress(rules)
		if err != nil {
			t.Fatal(err)
		}
		var parsed [2][][]string
		for i, list := range [][]string{policy.Allow, policy.Deny} {
			for _, rule := range list {
				parsed[i] = append(parsed[i], form.FindStringSubmatch(rule)[1:])
			}
		}
		for n := range addresses * lastPort * 2 {
			a, port, protocol := address(n%addresses), 1+n/addresses%lastPort, []string{"tcp", "udp"}[n/addresses/lastPort]
			want := slices.ContainsFunc(rules, func(r networking.NetworkPolicyEgressRule) bool {
				return (r.To == nil || slices.ContainsFunc(r.To, func(p networking.NetworkPolicyPeer) bool {
					return has(p.IPBlock.CIDR, a) && !slices.ContainsFunc(p.IPBlock.Except, func(hole string) bool { return has(hole, a) })
				})) && (r.Ports == nil || slices.ContainsFunc(r.Ports, func(p networking.NetworkPolicyPort) bool {
					return strings.EqualFold(string(*p.Protocol), protocol) && p.Port.IntValue() <= port && port <= int(*p.EndPort)
				}))
			})
			matches := func(rule []string) bool {
				low, _ := strconv.Atoi(rule[2])
				high, _ := strconv.Atoi(rule[3])
				return rule[0] == protocol && (rule[1] == "*" || has(rule[1], a)) && low <= port && port <= max(low, high)
			}
			if got := slices.ContainsFunc(parsed[0], matches) && !slices.ContainsFunc(parsed[1], matches); got != want {
				t.Fatalf("%s://%s:%d is %v under %+v, from %v", protocol, a, port, got, policy, rules)
			}
		}
	}
}
