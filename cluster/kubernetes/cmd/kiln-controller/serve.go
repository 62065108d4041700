package main

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"path/filepath"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/certwatcher"
	"sigs.k8s.io/controller-runtime/pkg/manager"
)

// serve has the manager run the router, whether it leads or not.
func serve(m manager.Manager, router http.Handler) error {
	if (*routerTLS != "") == *routerPlain {
		return errors.New("give the router a certificate by --router-tls, or behind a proxy that has one, --router-plain-http")
	}
	listener, err := net.Listen("tcp", *routerListen)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: router, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 2 * time.Minute, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	if *routerTLS != "" {
		watcher, err := certwatcher.New(filepath.Join(*routerTLS, "tls.crt"), filepath.Join(*routerTLS, "tls.key"))
		if err == nil {
			err = m.Add(watcher)
		}
		if err != nil {
			return err
		}
		listener = tls.NewListener(listener, &tls.Config{GetCertificate: watcher.GetCertificate, NextProtos: []string{"h2", "http/1.1"}})
	}
	return errors.Join(
		m.Add(&manager.Server{Name: "router", Server: server, Listener: listener, ShutdownTimeout: new(20 * time.Second)}),
		m.AddReadyzCheck("cache", func(r *http.Request) error {
			if !m.GetCache().WaitForCacheSync(r.Context()) {
				return errors.New("the cache is being filled")
			}
			return nil
		}),
	)
}
