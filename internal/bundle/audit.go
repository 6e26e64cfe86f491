package bundle

// No tenant's name starts with a hyphen, so the audit logs are kept under these.
const (
	// AuditTenant has each tenant's audit log, as an engagement of that tenant's name.
	AuditTenant = "-audit"
	// PlatformTenant has the platform's.
	PlatformTenant = "-platform"
)

// IsAudit reports whether a log's tenant is one of those.
func IsAudit(tenant string) bool { return tenant == AuditTenant || tenant == PlatformTenant }

// Subject says whose log a bundle has.
func (r *Reader) Subject() string {
	switch r.Tenant {
	case AuditTenant:
		return "the audit log of " + r.Engagement
	case PlatformTenant:
		return "the platform's audit log"
	}
	return r.Tenant + "/" + r.Engagement
}
