package main

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
)

// A status has every pipeline of the fleet in it, and gRPC's default is 4 MiB.
const largestResponse = 256 << 20

// dial uses mutual TLS when it is given an identity, and plaintext only on loopback.
func dial(server, tlsDir string) (*grpc.ClientConn, error) {
	host, _, err := net.SplitHostPort(server)
	if err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if tlsDir != "" {
		if transport, err = mutualTLS(tlsDir); err != nil {
			return nil, err
		}
	} else if host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return nil, fmt.Errorf("%s is beyond loopback; pass -tls-dir", server)
	}
	return grpc.NewClient(server,
		grpc.WithTransportCredentials(transport),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(largestResponse)))
}

func mutualTLS(dir string) (credentials.TransportCredentials, error) {
	identity, err := tls.LoadX509KeyPair(filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem"))
	if err != nil {
		return nil, err
	}
	trusted, err := os.ReadFile(filepath.Join(dir, "ca.pem"))
	if err != nil {
		return nil, err
	}
	authorities := x509.NewCertPool()
	if !authorities.AppendCertsFromPEM(trusted) {
		return nil, fmt.Errorf("ca.pem in %s holds no certificate", dir)
	}
	return credentials.NewTLS(&tls.Config{
		MinVersion:       tls.VersionTLS13,
		Certificates:     []tls.Certificate{identity},
		RootCAs:          authorities,
		VerifyConnection: requireAnalyzer,
	}), nil
}

// requireAnalyzer runs after the usual checks. Agents and the other services have certificates from
// the same authority, and may have the same host name. The role `service` stands for any service.
func requireAnalyzer(state tls.ConnectionState) error {
	units := slices.DeleteFunc(slices.Clone(state.PeerCertificates[0].Subject.OrganizationalUnit),
		func(unit string) bool { return !strings.HasPrefix(unit, "weir-") })
	if len(units) != 1 || (units[0] != "weir-analyzer" && units[0] != "weir-service") {
		return fmt.Errorf("the server's certificate is not an analyzer's: it has the roles %q", units)
	}
	return nil
}
