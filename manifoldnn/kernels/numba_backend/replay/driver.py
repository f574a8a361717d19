"""The kernel that runs a stage of a replay: the same launches on each chunk of the nodes."""

from manifoldnn.kernels.numba_backend.launch import (
    Int64s,
    Kernel,
    Varargs,
    call_address,
    partition_range,
    reinterpret_word,
)
from manifoldnn.kernels.numba_backend.simd import offset_pointer

OWN_VARIABLES = "workspace", "part", "round", "first_node", "chunk_nodes"
"""The variables that the kernel sets: this part's scratch memory and index, how many chunks it has
finished, and the present chunk."""

CHUNK_ALIGNMENT = 16
UNCHUNKED = 1 << 40
"""The chunk size of a stage that each part runs once."""

_MIN_SEGMENT_NODES = 2048
_OWN_COUNT = len(OWN_VARIABLES)


@Kernel
def run_stages(
    part: int,
    part_count: int,
    code: Int64s,
    code_size: int,
    workspace_bytes: int,
    variable_count: int,
    workspace: int,
    variables: Varargs,
) -> None:
    """Run the stages in `code`. The first of `variables` is the node count.

    A stage is the most nodes in a chunk, a word count, a term count, the words, and the terms. A
    term (word, variable, coefficient) is added to its word. The words are then a list of launches:
    each an entry point's address, its frame's length, and the frame.
    """
    table = reinterpret_word(workspace + part * workspace_bytes, code)
    table[0], table[1], node_count = workspace + part * workspace_bytes, part, variables[0]
    for index in range(variable_count):
        table[_OWN_COUNT + index] = variables[index]
    frames, position = offset_pointer(table, _OWN_COUNT + variable_count), 0
    # The parts take turns at the segments, so that they share a region of hubs.
    segment_count = part_count * min(max(node_count // (part_count * _MIN_SEGMENT_NODES), 1), 8)
    while position < code_size:
        max_nodes, word_count, term_count = code[position], code[position + 1], code[position + 2]
        words = offset_pointer(code, position + 3)
        position += 3 + word_count + 3 * term_count
        round_index = 0
        for segment in range(part, segment_count, part_count):
            low, high = partition_range(node_count, segment, segment_count)
            chunk_count = max(-((low - high) // max_nodes), 1)
            size = max(-((low - high) // (chunk_count * CHUNK_ALIGNMENT)), 1) * CHUNK_ALIGNMENT
            for first_node in range(low, max(high, low + 1), size):
                table[2], table[3], table[4] = round_index, first_node, min(size, high - first_node)
                round_index += 1
                for index in range(word_count):
                    frames[index] = words[index]
                for index in range(term_count):
                    term = offset_pointer(words, word_count + 3 * index)
                    frames[term[0]] += table[term[1]] * term[2]
                start = 0
                while start < word_count:
                    call_address(frames[start], (offset_pointer(frames, start + 2),))
                    start += 2 + frames[start + 1]
            if max_nodes == UNCHUNKED:
                break
