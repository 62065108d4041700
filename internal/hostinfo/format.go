package hostinfo

// StateFormat is the format of the node's database that this build reads and writes.
// An appliance's release records it, so that no host goes to a release that could
// not read its state.
const StateFormat = 1
