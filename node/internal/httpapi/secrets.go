package httpapi

func (s *Server) secretRoutes() {}
