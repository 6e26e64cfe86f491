package chunk

// Area is the part of a cluster's object storage that has durable snapshots.
const Area = "snapshots"

// TenantPrefix begins the key of all that a tenant has in the Area.
func TenantPrefix(tenant string) string { return tenant + "/" }

// FolderPrefix begins the keys of one part of a durable snapshot.
func FolderPrefix(tenant, folder string) string { return TenantPrefix(tenant) + folder + "/" }

// IndexObject is the last that is written in a folder.
const IndexObject = "index"
