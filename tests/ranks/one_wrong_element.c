// Preloaded into a rank, this adds 1 to element 5 of the result of one of the model's all-reduces.
#include <mpi.h>
#include <stdlib.h>

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  static int calls;
  int status = PMPI_Allreduce(from, to, count, type, op, comm);
  if (comm == MPI_COMM_WORLD && type == MPI_FLOAT && calls++ == atoi(getenv("WRONG_CALL"))) {
    ((float *)to)[5] += 1;
  }
  return status;
}
