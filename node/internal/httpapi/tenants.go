package httpapi

func (s *Server) tenantRoutes() {}
