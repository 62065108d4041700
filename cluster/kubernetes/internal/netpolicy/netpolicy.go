// Package netpolicy reads a SandboxTemplate's network policy: its egress rules for Kiln, and its
// ingress rules for the router. It calls nothing.
package netpolicy

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networking "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// Read translates a template's policy, for a router in the given namespace. It returns nil if the
// policy is not the controller's to manage, and with an error one that allows nothing.
func Read(t *extensions.SandboxTemplate, routerNamespace string) (*api.EgressPolicy, error) {
	if !isManaged(t) {
		return nil, nil
	} else if t.Spec.NetworkPolicy == nil {
		return &api.EgressPolicy{Mode: api.EgressOpen}, nil
	}
	policy, egressErr := egress(t.Spec.NetworkPolicy.Egress)
	_, ingressErr := ingress(t, routerNamespace)
	if err := cmp.Or(egressErr, ingressErr); err != nil {
		return &api.EgressPolicy{Mode: api.EgressClosed}, report.Invalid("Kiln cannot honour spec.networkPolicy.%v", err)
	}
	return policy, nil
}

// Admits reports whether the router may reach a port of a template's sandboxes.
func Admits(t *extensions.SandboxTemplate, routerNamespace string, port int) bool {
	if !isManaged(t) || t.Spec.NetworkPolicy == nil {
		return true
	}
	admitted, _ := ingress(t, routerNamespace)
	return admitted.have("tcp", port)
}

func isManaged(t *extensions.SandboxTemplate) bool {
	return t.Spec.NetworkPolicyManagement != extensions.NetworkPolicyManagementUnmanaged
}

func ingress(t *extensions.SandboxTemplate, routerNamespace string) (admitted ports, _ error) {
	for i, rule := range t.Spec.NetworkPolicy.Ingress {
		for j, peer := range rule.From {
			inReach := peer.NamespaceSelector != nil || t.Namespace == routerNamespace
			if peer.IPBlock != nil || !inReach || !selects(peer.NamespaceSelector, corev1.LabelMetadataName, routerNamespace) || !selects(peer.PodSelector, "app", "sandbox-router") {
				return nil, fmt.Errorf("ingress[%d].from[%d]: only the router reaches a sandbox, and that is app=sandbox-router in the namespace %s", i, j, routerNamespace)
			}
		}
		ranges, err := portsOf(rule.Ports)
		if err != nil {
			return nil, fmt.Errorf("ingress[%d].%w", i, err)
		}
		admitted = append(admitted, ranges...)
	}
	return admitted, nil
}

func selects(selector *metav1.LabelSelector, key, value string) bool {
	s, err := metav1.LabelSelectorAsSelector(cmp.Or(selector, &metav1.LabelSelector{}))
	return err == nil && s.Matches(labels.Set{key: value})
}

// A portRange is of the protocol tcp or udp.
type portRange struct {
	protocol  string
	low, high int
}

type ports []portRange

func (p ports) have(protocol string, port int) bool {
	return slices.ContainsFunc(p, func(r portRange) bool { return r.protocol == protocol && r.low <= port && port <= r.high })
}

func portsOf(listed []networking.NetworkPolicyPort) (ranges ports, _ error) {
	if len(listed) == 0 {
		return ports{{"tcp", 1, 65535}, {"udp", 1, 65535}}, nil
	}
	for i, p := range listed {
		r := portRange{strings.ToLower(string(ptr.Deref(p.Protocol, corev1.ProtocolTCP))), 1, 65535}
		if p.Port != nil {
			r.low, r.high = int(p.Port.IntVal), int(ptr.Deref(p.EndPort, p.Port.IntVal))
		}
		if r.protocol != "tcp" && r.protocol != "udp" || r.low < 1 || r.high < r.low || r.high > 65535 {
			return nil, fmt.Errorf("ports[%d]: give TCP or UDP, and a number or a range", i)
		}
		ranges = append(ranges, r)
	}
	return ranges, nil
}
