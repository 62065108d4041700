package protocol

// The generated code is committed, so only a change to a schema needs protoc
// (Debian's protobuf-compiler and libprotobuf-dev).

//go:generate sh -c "protoc -I schema --plugin=protoc-gen-go=$(go tool -n protoc-gen-go) --plugin=protoc-gen-connect-go=$(go tool -n protoc-gen-connect-go) --go_out=. --go_opt=module=github.com/kilnvm/kiln/internal/guest/protocol --connect-go_out=. --connect-go_opt=module=github.com/kilnvm/kiln/internal/guest/protocol kiln/guest.proto envd/process.proto envd/filesystem.proto"
