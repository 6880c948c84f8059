#include "ops/truncate.h"

#define EIGEN_MPL2_ONLY
#include <Eigen/QR>
#include <Eigen/SVD>
#include <cmath>

namespace tensorkeep {
namespace {

using Eigen::MatrixXd;

/// The R of a tall matrix's QR decomposition. `wide` is that matrix's transpose.
MatrixXd triangle_of(const LazyMatrix& wide) {
  const std::vector<double> values = wide.values();
  // Eigen goes by columns.
  const Eigen::HouseholderQR<MatrixXd> qr(Eigen::Map<const MatrixXd>(values.data(), wide.columns, wide.rows));
  return qr.matrixQR().topRows(std::min(wide.rows, wide.columns)).triangularView<Eigen::Upper>();
}

LazyMatrix transpose_of(const MatrixXd& matrix) {
  return LazyMatrix::of({matrix.data(), matrix.data() + matrix.size()}, matrix.cols(), matrix.rows());
}

}  // namespace

/// With left = Q₁T₁ and rightᵀ = Q₂T₂, the product has the singular values of the small T₁T₂ᵀ = U S Vᵀ. Its best
/// factors are left × T₂ᵀV / √S and UᵀT₁ / √S × right, so the Qs need not be formed or kept.
Truncation truncate_product(const LazyMatrix& left, const LazyMatrix& right, std::int64_t rank) {
  const MatrixXd of_left = triangle_of(left.transposed());
  const MatrixXd of_right = triangle_of(right).transpose();
  const MatrixXd core = of_left * of_right;
#if EIGEN_VERSION_AT_LEAST(5, 0, 0)
  const Eigen::BDCSVD<MatrixXd, Eigen::ComputeThinU | Eigen::ComputeThinV> svd(core);
#else
  const Eigen::BDCSVD<MatrixXd> svd(core, Eigen::ComputeThinU | Eigen::ComputeThinV);
#endif
  const Eigen::VectorXd& singular = svd.singularValues();
  MatrixXd for_left = MatrixXd::Zero(left.columns, rank);
  MatrixXd for_right = MatrixXd::Zero(left.columns, rank);
  // Below this, a singular value is the noise of rounding.
  const double least = 1e-12 * of_left.norm() * of_right.norm();
  Truncation truncation{.whole = singular.squaredNorm()};
  for (Eigen::Index i = 0; i < singular.size(); ++i) {
    if (i >= rank || singular[i] <= least) {
      truncation.lost += singular[i] * singular[i];
      continue;
    }
    for_left.col(i) = of_right * svd.matrixV().col(i) / std::sqrt(singular[i]);
    for_right.col(i) = of_left.transpose() * svd.matrixU().col(i) / std::sqrt(singular[i]);
  }
  truncation.left = product(left, transpose_of(for_left).transposed());
  truncation.right = product(transpose_of(for_right), right);
  return truncation;
}

}  // namespace tensorkeep
