// Preloaded into a rank, this swaps columns 0 and 16 of every row that has SWAP_WIDTH columns.
// SWAP says where: in what the rank puts into each all-reduce, or in the result that it gets.
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

static void swap(char *rows, int count, int width, int size) {
  char held[8];
  for (char *row = rows; row < rows + (size_t)count * size; row += width * size) {
    memcpy(held, row, size);
    memcpy(row, row + 16 * size, size);
    memcpy(row + 16 * size, held, size);
  }
}

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  int size, width = atoi(getenv("SWAP_WIDTH"));
  MPI_Type_size(type, &size);
  int affected = comm == MPI_COMM_WORLD && count % width == 0;
  int in_input = !strcmp(getenv("SWAP"), "input");
  if (affected && in_input) {
    if (from != MPI_IN_PLACE) memcpy(to, from, (size_t)count * size);
    from = MPI_IN_PLACE;
    swap(to, count, width, size);
  }
  int status = PMPI_Allreduce(from, to, count, type, op, comm);
  if (affected && !in_input) swap(to, count, width, size);
  return status;
}
