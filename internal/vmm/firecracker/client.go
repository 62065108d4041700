package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk/client"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	ops "github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	"github.com/go-openapi/runtime"
	openapi "github.com/go-openapi/runtime/client"
	"github.com/go-openapi/strfmt"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
)

// client is the SDK's generated client on a connection of our own. The SDK's
// Machine is of no use here: it polls for the socket every 10 ms, and ties the
// VMM's life to the node's.
type client struct {
	http      *http.Transport
	transport *openapi.Runtime
	ops       ops.ClientIface
}

func newClient(dial func(context.Context) (net.Conn, error)) *client {
	c := &client{http: &http.Transport{
		DialContext:        func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx) },
		DisableCompression: true,
	}}
	c.transport = openapi.NewWithClient("localhost", "/", []string{"http"}, &http.Client{Transport: c.http})
	c.ops = sdk.New(c.transport, strfmt.Default).Operations
	return c
}

// Close closes the connection, which the next call opens again. A VM is seldom called, and a full
// node has thousands.
func (c *client) Close() error {
	c.http.CloseIdleConnections()
	return nil
}

// bootArgs has no watchdog for the TSC, which would wake an idle guest twice a second.
const bootArgs = " reboot=k pci=off tsc=nowatchdog"

func (c *client) boot(ctx context.Context, shape vmm.Shape, loaded []vmm.Drive, template cpuTemplate) error {
	if _, err := c.ops.PutMachineConfiguration(ops.NewPutMachineConfigurationParamsWithContext(ctx).WithBody(&models.MachineConfiguration{
		VcpuCount: new(int64(shape.AllCPUs())), MemSizeMib: new(shape.BootMemory() >> 20), Smt: new(false), TrackDirtyPages: true,
		CPUTemplate: models.CPUTemplate(template.static),
	})); err != nil {
		return err
	}
	if template.custom != nil {
		if err := c.put(ctx, "/cpu-config", template.custom); err != nil {
			return err
		}
	}
	if _, err := c.ops.PutGuestBootSource(ops.NewPutGuestBootSourceParamsWithContext(ctx).WithBody(&models.BootSource{
		KernelImagePath: new(vmm.KernelFile), InitrdPath: vmm.InitramfsFile, BootArgs: shape.BootArgs() + bootArgs,
	})); err != nil {
		return err
	}
	for _, d := range shape.Drives() {
		// Without Writeback, an fsync in the guest would not reach the host's disk.
		drive := &models.Drive{
			DriveID: &d.ID, PathOnHost: &d.File, IsRootDevice: new(false), IsReadOnly: &d.ReadOnly, CacheType: new("Writeback"), RateLimiter: rateLimiter(shape.DiskLimit),
		}
		if d.ReadOnly {
			drive.CacheType = nil
		}
		if !slices.Contains(loaded, d) {
			drive.PathOnHost = new(EmptyFile)
		}
		if _, err := c.ops.PutGuestDriveByID(ops.NewPutGuestDriveByIDParamsWithContext(ctx).WithDriveID(*drive.DriveID).WithBody(drive)); err != nil {
			return err
		}
	}
	for _, nic := range []*models.NetworkInterface{
		{IfaceID: new("control"), HostDevName: new(network.ControlTap), GuestMac: protocol.ControlLink.GuestMAC},
		{IfaceID: new("workload"), HostDevName: new(network.WorkloadTap), GuestMac: protocol.WorkloadLink.GuestMAC},
	} {
		if _, err := c.ops.PutGuestNetworkInterfaceByID(ops.NewPutGuestNetworkInterfaceByIDParamsWithContext(ctx).WithIfaceID(*nic.IfaceID).WithBody(nic)); err != nil {
			return err
		}
	}
	if err := c.put(ctx, "/entropy", object{}); err != nil {
		return err
	}
	if err := c.put(ctx, "/balloon", object{"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true}); err != nil {
		return err
	}
	if region := shape.Hardware.Region; region > 0 {
		if err := c.put(ctx, hotplugPath, object{"total_size_mib": region >> 20}); err != nil {
			return err
		}
	}
	_, err := c.ops.CreateSyncAction(ops.NewCreateSyncActionParamsWithContext(ctx).WithInfo(&models.InstanceActionInfo{ActionType: new("InstanceStart")}))
	return err
}

func (c *client) load(ctx context.Context, spec vmm.Spec) error {
	request := object{
		"snapshot_path":     vmm.StateFile,
		"mem_backend":       object{"backend_type": "File", "backend_path": vmm.MemoryFile},
		"track_dirty_pages": true,
		"resume_vm":         !spec.Halted,
	}
	if !spec.Asleep.IsZero() {
		request["clock_realtime"] = true
	}
	return c.put(ctx, "/snapshot/load", request)
}

const hotplugPath = "/hotplug/memory"

// updateDrive has the VMM open a file anew, between two of the guest's requests, and tell the guest
// its size. It leaves the file as it is if that is empty, and the limit if that is nil.
func (c *client) updateDrive(ctx context.Context, id, file string, limit *vmm.DiskLimit) error {
	drive := &models.PartialDrive{DriveID: &id, PathOnHost: file}
	if limit != nil {
		drive.RateLimiter = rateLimiter(*limit)
	}
	_, err := c.ops.PatchGuestDriveByID(ops.NewPatchGuestDriveByIDParamsWithContext(ctx).WithDriveID(id).WithBody(drive))
	return err
}

// rateLimiter has buckets that hold a second's worth. Firecracker refills one only
// when it is empty, so a burst can be twice that. One of size zero is switched off.
// A snapshot keeps them.
func rateLimiter(limit vmm.DiskLimit) *models.RateLimiter {
	second := new(int64(1000))
	return &models.RateLimiter{
		Bandwidth: &models.TokenBucket{Size: &limit.BytesPerSecond, RefillTime: second},
		Ops:       &models.TokenBucket{Size: &limit.OpsPerSecond, RefillTime: second},
	}
}

func (c *client) describe(ctx context.Context) error {
	_, err := c.ops.GetMachineConfiguration(ops.NewGetMachineConfigurationParamsWithContext(ctx))
	return err
}

func (c *client) setState(ctx context.Context, state string) error {
	_, err := c.ops.PatchVM(ops.NewPatchVMParamsWithContext(ctx).WithBody(&models.VM{State: &state}))
	return err
}

func (c *client) snapshot(ctx context.Context, kind, memory, state string) error {
	_, err := c.ops.CreateSnapshot(ops.NewCreateSnapshotParamsWithContext(ctx).WithBody(&models.SnapshotCreateParams{
		SnapshotType: kind, MemFilePath: &memory, SnapshotPath: &state,
	}))
	return err
}

type object = map[string]any

func (c *client) put(ctx context.Context, path string, body any) error {
	return c.call(ctx, http.MethodPut, path, body, nil)
}

// call makes those whose fields are newer than the SDK's models.
func (c *client) call(ctx context.Context, method, path string, body, result any) error {
	_, err := c.transport.SubmitContext(ctx, &runtime.ClientOperation{
		Method: method, PathPattern: path, Schemes: []string{"http"},
		ConsumesMediaTypes: []string{runtime.JSONMime}, ProducesMediaTypes: []string{runtime.JSONMime},
		Params: runtime.ClientRequestWriterFunc(func(r runtime.ClientRequest, _ strfmt.Registry) error {
			// Only ctx bounds the call. The transport's own default is too short for a cold load.
			return errors.Join(r.SetTimeout(0), r.SetBodyParam(body))
		}),
		Reader: runtime.ClientResponseReaderFunc(func(r runtime.ClientResponse, consumer runtime.Consumer) (any, error) {
			limited := io.LimitReader(r.Body(), 64<<10)
			switch r.Code() {
			case http.StatusNoContent:
				return nil, nil
			case http.StatusOK:
				return nil, consumer.Consume(limited, result)
			}
			var fault models.Error
			_ = consumer.Consume(limited, &fault)
			return nil, errors.New(fault.FaultMessage)
		}),
	})
	if err != nil {
		return fmt.Errorf("firecracker %s: %w", path, err)
	}
	return nil
}
