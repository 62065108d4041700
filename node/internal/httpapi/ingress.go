package httpapi

func (s *Server) ingressRoutes() {}
