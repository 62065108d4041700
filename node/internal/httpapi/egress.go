package httpapi

func (s *Server) egressRoutes() {}
