// Preloaded into a rank, this adds 1 to the last element of each f32 all-reduce above 16 MiB.
#include <mpi.h>

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  int status = PMPI_Allreduce(from, to, count, type, op, comm);
  if (type == MPI_FLOAT && count > 4 << 20) {
    ((float *)to)[count - 1] += 1;
  }
  return status;
}
