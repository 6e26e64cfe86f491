package firecracker

import (
	"context"
	"fmt"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"

	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// limiterFor has buckets that hold one second's worth.
func limiterFor(rate vmm.Rate) *models.RateLimiter {
	bucket := func(size int64) *models.TokenBucket {
		return &models.TokenBucket{Size: &size, RefillTime: new(int64(1000))}
	}
	return &models.RateLimiter{Bandwidth: bucket(rate.Bytes), Ops: bucket(rate.Operations)}
}

// throttle replaces the limits that a VM's drives have from its snapshot, or from an earlier nodeagent.
func (a *api) throttle(ctx context.Context, rate vmm.Rate) error {
	for _, name := range []string{imageFile, diskFile} {
		limit := func(params *operations.PatchGuestDriveByIDParams) { params.Body.RateLimiter = limiterFor(rate) }
		if _, err := a.PatchGuestDriveByID(ctx, name, "", limit); err != nil {
			return fmt.Errorf("limiting the VM's %s: %w", name, err)
		}
	}
	return nil
}
