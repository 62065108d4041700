package sparse

// Split divides ranges into the parts that lie inside cut and those that do not. All four lists
// are in order, and without overlaps.
func Split(ranges, cut []Range) (inside, outside []Range) {
	for _, r := range ranges {
		for r.Start < r.End {
			for len(cut) > 0 && cut[0].End <= r.Start {
				cut = cut[1:]
			}
			part := r
			if len(cut) > 0 && cut[0].Start <= r.Start {
				part.End = min(r.End, cut[0].End)
				inside = Extend(inside, part)
			} else {
				if len(cut) > 0 {
					part.End = min(r.End, cut[0].Start)
				}
				outside = Extend(outside, part)
			}
			r.Start = part.End
		}
	}
	return inside, outside
}
