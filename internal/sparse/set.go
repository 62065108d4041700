package sparse

// A Set has a bit for each Block of a file, the first in the lowest bit of the first byte.
type Set []byte

// NewSet returns the empty set of a file of the given size.
func NewSet(size int64) Set { return make(Set, (size+8*Block-1)/(8*Block)) }

// Blocks widens r to whole blocks.
func (r Range) Blocks() Range {
	return Range{r.Start &^ (Block - 1), (r.End + Block - 1) &^ (Block - 1)}
}

// Len is the number of bytes in r.
func (r Range) Len() int64 { return r.End - r.Start }

// InSet is the bytes of a Set that have r's bits.
func (r Range) InSet() Range {
	return Range{r.Start / (8 * Block), (r.End + 8*Block - 1) / (8 * Block)}
}

// Add puts in the blocks that r touches.
func (s Set) Add(r Range) {
	for block, end := r.Start/Block, r.Blocks().End/Block; block < end; block++ {
		if block%8 == 0 && end-block >= 8 {
			s[block/8], block = 0xff, block+7
		} else {
			s[block/8] |= 1 << (block % 8)
		}
	}
}

// Missing returns the parts of r whose blocks are not in the set.
func (s Set) Missing(r Range) (missing []Range) {
	for at := r.Start; at < r.End; {
		block, step := at/Block, int64(1)
		bits := s[block/8]
		if bits == 0 || bits == 0xff {
			step = 8 - block%8
		}
		end := min((block+step)*Block, r.End)
		if bits&(1<<(block%8)) == 0 {
			missing = Extend(missing, Range{at, end})
		}
		at = end
	}
	return missing
}

// Without returns the parts of r that no range of a sorted list covers.
func (r Range) Without(list []Range) []Range {
	_, rest := Split([]Range{r}, list)
	return rest
}

// Batches cuts ranges into lists of at most so many bytes.
func Batches(ranges []Range, most int64) (batches [][]Range) {
	var room int64
	for _, r := range ranges {
		for r.Start < r.End {
			if room == 0 {
				batches, room = append(batches, nil), most
			}
			piece := Range{r.Start, min(r.End, r.Start+room)}
			batches[len(batches)-1] = append(batches[len(batches)-1], piece)
			r.Start, room = piece.End, room-piece.Len()
		}
	}
	return batches
}

// Total is the number of bytes in a list of ranges.
func Total(ranges []Range) (bytes int64) {
	for _, r := range ranges {
		bytes += r.Len()
	}
	return bytes
}
