#include <float_array/pybind11.hpp>

#include "mlp.hpp"

namespace py = pybind11;

PYBIND11_MODULE(mlp_pybind11, module) {
    py::class_<Mlp>(module, "Mlp")
        .def(py::init<fa::WeightMap>(), py::arg("weights"))
        .def("predict", &Mlp::predict, py::arg("inputs"))
        .def("train", &Mlp::train, py::arg("inputs"))
        .def("export_weights", &Mlp::export_weights)
        .def("import_weights", &Mlp::import_weights, py::arg("weights"))
        .def("set_learning_rate", &Mlp::set_learning_rate, py::arg("rate"));
}
